"""`greta bench`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from greta.cli import options, profiling, terminal
from greta.llm import DEFAULT_MODEL
from greta.llm.placement import Placement


def bench(
    model: Annotated[
        str,
        Option(
            help="As for run, or random weights in a real model's shape, such as random:8b or "
            "random:qwen3.5-9b, with a format if wanted: random:8b:q4_k_m."
        ),
    ] = DEFAULT_MODEL,
    device: options.Device = "auto",
    split: options.Split = None,
    layers: options.Layers = None,
    experts_device: options.ExpertsDevice = None,
    revision: options.Revision = None,
    quantize: options.Quantize = None,
    numerics: options.Numerics = "invariant",
    prefill: Annotated[int, Option(min=1, help="Tokens of the prompt.")] = 512,
    decode: Annotated[int, Option(min=1, help="Tokens to generate.")] = 128,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each.")] = 3,
    tune: Annotated[
        bool, Option("--tune", help="First search faster tiles with the same bits, and keep them.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    profile: options.Profile = None,
) -> None:
    """Measure prefill and decode rates, and the share of memory bandwidth that decoding reaches."""
    from greta.diagnostics import bench as measure  # Other commands start sooner without it.

    profiled = profiling.into(profile)
    with terminal.loading_bar():
        report = measure.run(
            model,
            Placement.open(device, split, layers, experts_device),
            prefill,
            decode,
            repeats,
            revision,
            quantize,
            tune,
            profiled,
            numerics,
        )
    if as_json:
        print(json.dumps(asdict(report), indent=2))
        return
    print(f"{report.model} ({', '.join(report.formats)}) on {report.placement}")
    for gain in report.tuning:
        print(
            f"tuned {gain.phase} of {gain.rows}: {gain.before_ms:.3f} to {gain.after_ms:.3f} ms a "
            f"step; {gain.changed} new tile(s) of {gain.tried} tried"
        )
    for name, rate in (("prefill", report.prefill), ("decode", report.decode)):
        print(
            f"{name:<8}{rate.tokens:>5} tokens {rate.median:>10,.1f} tokens/s "
            f"({rate.lowest:,.1f} to {rate.highest:,.1f})"
        )
    print(
        f"decoding reads {report.bytes_per_token / 1e9:.2f} GB a token: "
        f"{report.bandwidth_share:.0%} of the measured {report.bandwidth_gb_s:,.1f} GB/s"
    )
