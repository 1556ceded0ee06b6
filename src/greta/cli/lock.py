"""`greta lock`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from greta import lock as lock_file
from greta.cli import options, terminal


def lock(
    model: Annotated[
        str | None, Option(help="Also record this model's revision and its files' hashes.")
    ] = None,
    device: options.Device = "auto",
    split: options.Split = None,
    layers: options.Layers = None,
    experts_device: options.ExpertsDevice = None,
    revision: options.Revision = None,
    numerics: options.Numerics = "invariant",
    quantize: options.Quantize = None,
    cache_format: options.CacheFormat = None,
    check: Annotated[
        bool, Option("--check", help="Write nothing: name each difference, and exit 1 on any.")
    ] = False,
    file: Annotated[Path, Option(help="The lock file.")] = lock_file.PATH,
) -> None:
    """Record what decides the bits of a run, or check it against the record."""
    run = lock_file.Run(
        device, model, revision, numerics, quantize, cache_format, split, layers, experts_device
    )
    if not check:
        lock_file.write(file, run)
        terminal.notice(f"Wrote {file}.")
    elif differences := lock_file.differences(file, run):
        print("\n".join(differences))
        raise Exit(1)
    else:
        terminal.notice(f"Everything is as in {file}.")
