"""`greta check`."""

import platform
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from greta import hardware
from greta.cli import options, terminal
from greta.errors import InvalidArgument
from greta.runtime.device import device as open_device


def check(
    device: options.Device = "auto",
    split: options.Split = None,
    layers: options.Layers = None,
    experts_device: options.ExpertsDevice = None,
    receipt: Annotated[
        Path | None,
        Option(metavar="FILE", help="Replay a receipt, and name the first step that differs."),
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="DEVICE", help="Run in step with it, and name the first op that differs."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="Where a receipt's model is now, or what --against runs; else a random one."),
    ] = None,
    revision: options.Revision = None,
    numerics: Annotated[str | None, Option(help="For --against; portable by default.")] = None,
    quantize: options.Quantize = None,
    everything: Annotated[
        bool, Option("--all", help="Run every op case of the test suite. It can take minutes.")
    ] = False,
) -> None:
    """Prove that a device computes right, and with the same bits. The report suits a bug report."""
    if receipt is not None and (numerics or quantize):
        raise InvalidArgument("a receipt has its own settings; leave out --numerics and --quantize")
    if receipt is None and revision and not model:
        raise InvalidArgument("--revision describes a model; add --model")
    if everything and (receipt is not None or against is not None):
        raise InvalidArgument("--all runs op cases; leave out --receipt and --against")
    placing: dict[str, Any] = dict(split=split, layers=layers, experts_device=experts_device)
    placing = {name: value for name, value in placing.items() if value is not None}
    if placing and (receipt is None or against is not None):
        raise InvalidArgument(
            "--split, --layers and --experts-device say where a receipt is replayed; use them with "
            "--receipt, and without --against"
        )
    if receipt is not None or against is not None:
        placing |= {} if device == "auto" else {"device": device}
        _compare(placing, receipt, against, model, revision, numerics or "portable", quantize)
    elif model or numerics or quantize:
        raise InvalidArgument("--model, --numerics and --quantize need --against or --receipt")
    else:
        _prove(device, everything)


def _compare(
    placing: dict[str, Any],
    path: Path | None,
    against: str | None,
    model: str | None,
    revision: str | None,
    numerics: str,
    quantize: str | None,
) -> None:
    from greta.diagnostics import lockstep, random_model, replay
    from greta.llm.checkpoints import open_checkpoint
    from greta.llm.placement import Placement
    from greta.llm.receipts import file

    recorded = None if path is None else file.read(path)
    numerics = recorded.setup.numerics if recorded else numerics
    if recorded and against is None and not placing:
        placement = replay.placement_of(recorded.setup)
    else:
        placement = Placement.open(**placing)
    one, other = placement.devices[0], None if against is None else open_device(against)
    if other:
        lockstep.check_comparable(numerics, one, other)
    if recorded:
        checkpoint = replay.checkpoint_of(recorded.setup, model, revision)
        trial = lockstep.Trial.of_receipt(recorded, checkpoint)
    else:
        checkpoint = open_checkpoint(model, revision) if model else random_model.small_checkpoint()
        trial = lockstep.Trial.usual(checkpoint, numerics, quantize)
    places = f"{placement} and {other.id} ({other.name})" if other else placement
    terminal.notice(f"{trial.checkpoint.name} on {places}, with {numerics} numerics")
    if one is other:
        terminal.notice("Both are one device, so this shows only whether it repeats itself.")
    with terminal.loading_bar():
        if other:
            verdict = lockstep.compare(trial, one, other)
        else:
            assert recorded
            verdict = replay.replay(recorded, trial.checkpoint, placement)
    print(verdict.report)
    if not verdict.identical:
        raise typer.Exit(1)


def _prove(device: str, everything: bool) -> None:
    from greta.diagnostics import check as checks  # Other commands start sooner without it.

    opened, start = open_device(device), time.perf_counter()
    facts = {"device": f"{opened.id} ({opened.name})", **hardware.identity(opened.id)}
    for name, value in {**facts, "python": platform.python_version()}.items():
        if value:
            print(f"{name}: {' '.join(value) if isinstance(value, list) else value}")
    print(flush=True)

    with terminal.loading_bar():
        outcomes = list(checks.run(opened, everything))
    for outcome in outcomes:
        print(f"{'ok' if outcome.passed else 'FAILED':<8}{outcome.name}: {outcome.detail}")
    failed = sum(not outcome.passed for outcome in outcomes)
    summary = (
        f"{failed} of {len(outcomes)} checks failed"
        if failed
        else f"All {len(outcomes)} checks passed"
    )
    print(f"\n{summary}, in {time.perf_counter() - start:.0f} s.")
    if failed:
        raise typer.Exit(1)
