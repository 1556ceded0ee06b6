"""`greta check`."""

import platform
import time

import typer

from greta import hardware
from greta.cli import options, terminal
from greta.runtime.device import device as open_device


def check(device: options.Device = "auto") -> None:
    """Prove that a device computes right, and with the same bits. The report suits a bug report."""
    from greta.diagnostics import check as checks  # Other commands start sooner without it.

    opened, start = open_device(device), time.perf_counter()
    facts = {"device": f"{opened.id} ({opened.name})", **hardware.identity(opened.id)}
    for name, value in {**facts, "python": platform.python_version()}.items():
        if value:
            print(f"{name}: {' '.join(value) if isinstance(value, list) else value}")
    print(flush=True)

    with terminal.loading_bar():
        outcomes = list(checks.run(opened))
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
