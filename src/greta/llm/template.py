"""Rendering chat templates, in a sandbox and within limits of time, memory and output."""

import atexit
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import LifoQueue
from typing import Any

from greta import forking, host
from greta.errors import InvalidArgument, ModelError

_SECONDS = 5.0
_MEMORY_BYTES = 1 << 30
_PROCESSES = 4
_OWN_CHARACTERS = 1 << 20  # what a template may write beyond a few copies of its input


class Exhausted(ModelError):
    """A template has run out of time or memory."""


class _Renderer:
    """A process that renders for all models. It starts again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            script = Path(__file__).with_name("template_process.py")
            command = [sys.executable, "-S", str(script), *map(str, filter(None, sys.path))]
            try:
                self._process = host.start_helper(command, stderr=subprocess.DEVNULL)
            except OSError as error:
                raise ModelError(f"cannot start Python for the template: {error}") from None
            host.limit_memory(self._process, _MEMORY_BYTES)
        return self._process

    def ask(self, request: str) -> tuple[str, str]:
        process, line, began = self.start(), b"", time.monotonic()
        assert process.stdin
        assert process.stdout
        try:
            with suppress(OSError):
                process.stdin.write(request.encode() + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            if not (whole := line.endswith(b"\n")):  # Else a late reply would be misread.
                self.stop()
        if whole:
            outcome, text = json.loads(line)
            return outcome, text
        if time.monotonic() - began >= _SECONDS:
            return "exhausted", f"it was still running after {_SECONDS:g} seconds"
        return "exhausted", f"its process ended with status {process.returncode}"

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()
            process.wait()


class _Renderers:
    """A pool. It starts a further process only while the running ones are all busy."""

    def __init__(self) -> None:
        self._forget()
        forking.in_child(self._forget)
        atexit.register(self._stop)

    def _forget(self) -> None:
        self._all = [_Renderer() for _ in range(_PROCESSES)]
        self._idle: LifoQueue[_Renderer] = LifoQueue()
        for renderer in self._all:
            self._idle.put(renderer)

    def _stop(self) -> None:
        for renderer in self._all:
            renderer.stop()

    @contextmanager
    def one(self) -> Iterator[_Renderer]:
        idle = self._idle
        renderer = idle.get()
        try:
            yield renderer
        finally:
            idle.put(renderer)


_renderers = _Renderers()


def prepare() -> None:
    """Start a renderer now, so that it is ready once the weights are."""
    with suppress(ModelError), _renderers.one() as renderer:
        renderer.start()


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        given = json.dumps(variables)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"messages and tools must be plain JSON data: {error}") from None
    characters = _OWN_CHARACTERS + 8 * len(given)
    with _renderers.one() as renderer:
        outcome, text = renderer.ask(f"[{json.dumps(source)}, {given}, {characters}, {_SECONDS}]")
    if outcome == "refused":
        raise InvalidArgument(f"the model's chat template refuses these messages: {text}")
    if outcome == "memory":
        outcome, text = "exhausted", f"it needs more than {_MEMORY_BYTES:,} bytes of memory"
    if outcome != "text":
        kind = Exhausted if outcome == "exhausted" else ModelError
        raise kind(f"the model's chat template failed: {text}; repair it, or give a plain prompt")
    return text
