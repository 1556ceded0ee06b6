"""Rendering chat templates, in a sandbox and within limits of time, memory and output."""

import atexit
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from greta import forking
from greta.errors import InvalidArgument, ModelError

_SECONDS = 5.0  # of processor time
_OWN_CHARACTERS = 1 << 20  # what a template may write beyond a few copies of its input


class _Renderer:
    """The one process that renders for all models. It starts again after a failure."""

    def __init__(self) -> None:
        self._forget()
        forking.in_child(self._forget)
        atexit.register(self._stop)

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                script = Path(__file__).with_name("template_process.py")
                try:
                    self._process = subprocess.Popen(
                        [sys.executable, "-S", script, *map(str, filter(None, sys.path))],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,  # out of Ctrl-C's reach; it ends with its input
                    )
                except OSError as error:
                    raise ModelError(f"cannot start Python for the template: {error}") from None
            return self._process

    def ask(self, request: str) -> tuple[str, str]:
        with self._lock:
            process, line = self.start(), b""
            assert process.stdin
            assert process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(request.encode() + b"\n")
                    process.stdin.flush()
                line = process.stdout.readline()
            finally:
                if not (whole := line.endswith(b"\n")):  # A late answer must not meet the next.
                    self._stop()
        if whole:
            outcome, text = json.loads(line)
            return outcome, text
        if process.returncode == -signal.SIGPROF:
            return "failed", f"it was still running after {_SECONDS:g} seconds"
        return "failed", f"its process ended with status {process.returncode}"

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
            process.wait()


_renderer = _Renderer()


def prepare() -> None:
    """Start the renderer now, so that it is ready once the weights are."""
    with suppress(ModelError):
        _renderer.start()


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        given = json.dumps(variables)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"messages and tools must be plain JSON data: {error}") from None
    characters = _OWN_CHARACTERS + 8 * len(given)
    outcome, text = _renderer.ask(f"[{json.dumps(source)}, {given}, {characters}, {_SECONDS}]")
    if outcome == "refused":
        raise InvalidArgument(f"the model's chat template refuses these messages: {text}")
    if outcome == "failed":
        raise ModelError(
            f"the model's chat template failed: {text}; repair it, or give a plain prompt"
        )
    return text
