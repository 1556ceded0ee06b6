"""Collecting the answers of a model, or of its replicas, in one receipt."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from greta import identity
from greta.errors import Closed, Error, InvalidArgument
from greta.hardware.selection import say_once
from greta.llm import sources
from greta.llm.checkpoints import Checkpoint
from greta.llm.engine import Engine, Job, Update
from greta.llm.placement import Layout
from greta.llm.receipts import destination, file, settings, witness
from greta.llm.receipts.contents import Answer, Score, Setup, Step
from greta.llm.receipts.witness import Evidence

# Each write replaces the whole file, and is followed by a pause of _PAUSE_FACTOR times its duration
# (at least _LEAST_PAUSE seconds). Writing thus takes a bounded share of the time.
_PAUSE_FACTOR, _LEAST_PAUSE = 50, 0.25


class Transcript:
    """One answer as it arrives. `add` and `end` take no lock, so a finaliser may call them."""

    def __init__(self, job: Job, own: Mapping[str, Any], wake: Callable[[], object]) -> None:
        self._settings, self._wake = own, wake
        self._job: Job | None = job  # dropped once the answer has ended and is serialised
        self._evidence: list[Evidence] = []
        self._entry: file.Entry | None = None
        self._ended = False

    def add(self, update: Update, evidence: Evidence) -> None:
        if not self._ended:
            self._evidence.append(evidence)
            if update.outcome:
                self.end()

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._wake()

    def entry(self) -> file.Entry | None:
        """The answer so far, or None if it has nothing to replay."""
        ended, job, parts = self._ended, self._job, self._evidence[:]
        if job is not None:
            scores: list[Score] = [score for part in parts for score in part.scores]
            steps: list[Step] = [step for part in parts for step in part.steps]
            if scores or steps:
                self._entry = file.Entry.of(Answer(job, scores, steps), self._settings)
            if ended:
                self._job, self._evidence = None, []
        return self._entry


class Recorder:
    """Records answers from any thread. A background thread writes, so no answer waits for disk.

    It is created before the model loads, so that bad arguments fail early. Call `admit` once the
    model has loaded.
    """

    def __init__(self, path: Path, checkpoint: Checkpoint, options: Mapping[str, Any]) -> None:
        """`options` are those of `greta.LLM`."""
        if not checkpoint.files:
            raise InvalidArgument(f"{checkpoint.name} has no files, so no receipt can name it")
        destination.check_apart(path, checkpoint.files)
        quantize, cache_format = options.get("quantize"), options.get("cache_format")
        self.path = path
        self.answers = 0  # how many the file has
        self._of_the_model = partial(
            Setup,
            model=checkpoint.name,
            revision=sources.locate(checkpoint.name, options.get("revision")).revision,
            files=identity.digests(checkpoint.files),
            numerics=options.get("numerics", "invariant"),
            quantize=quantize and str(quantize).lower(),
            cache_format=cache_format and str(cache_format).lower(),
        )
        self._setup: Setup | None = None
        self._fingerprint = ""
        self._transcripts: list[Transcript] = []
        self._of_grammars: Mapping[str, str | None] = {}
        self._written: list[file.Entry] = []
        self._process, self._lock = os.getpid(), threading.Lock()
        self._news: SimpleQueue[None] = SimpleQueue()
        self._closed = threading.Event()

    def admit(self, context: int, layout: Layout, fingerprint: str = "") -> None:
        """Register a loaded model, or a replica, whose fingerprint must equal the first one's."""
        machine = identity.of_layout(layout, "invariant")
        with self._lock:
            if self._setup is None:
                split = None if layout.is_whole else layout
                self._setup = self._of_the_model(context=context, machine=machine, layout=split)
                self._fingerprint = fingerprint
                threading.Thread(target=self._keep_up, name="greta-receipt", daemon=True).start()
                atexit.register(self.close)
            if fingerprint != self._fingerprint:
                raise InvalidArgument(self._refusal(self._setup, layout, machine))
            self._setup = replace(self._setup, context=max(context, self._setup.context))

    def begin(self, jobs: Sequence[Job]) -> list[Transcript]:
        """The file has the answers in the order in which they began."""
        self._check_open()
        wake = partial(self._news.put, None)
        begun = [Transcript(job, settings.of(job), wake) for job in jobs]
        if not self._of_grammars and any(job.has_grammar for job in jobs):
            self._of_grammars = identity.of_grammars()
        self._transcripts += [t for t, job in zip(begun, jobs, strict=True) if not job.embed]
        return begun

    def run(self, engine: Engine, jobs: Sequence[Job]) -> Generator[tuple[int, Update], None, None]:
        """`Engine.run`, with all that it yields recorded."""
        return self._follow(jobs, witness.run(engine, jobs))

    def close(self) -> None:
        """Writes what is left. If that fails, it may be called again."""
        if os.getpid() != self._process:  # A forked child has only an old copy of the answers.
            return
        self._closed.set()
        self._news.put(None)
        self._write()
        atexit.unregister(self.close)
        with self._lock:
            self._transcripts, self._written = [], []

    def _follow(
        self, jobs: Sequence[Job], updates: Generator[tuple[int, Update, Evidence], None, None]
    ) -> Generator[tuple[int, Update], None, None]:
        transcripts = self.begin(jobs)
        try:
            with closing(updates):
                for index, update, evidence in updates:
                    transcripts[index].add(update, evidence)
                    self._check_open()
                    yield index, update
        finally:
            for transcript in transcripts:
                transcript.end()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise Closed(f"the receipt {self.path} was closed, and takes no more answers")

    def _refusal(self, setup: Setup, layout: Layout, machine: Mapping[str, str | None]) -> str:
        opening = f"the worker on {', '.join(layout.split)} cannot join the receipt, as"
        facts = identity.unlike(setup.machine, machine)
        if facts and setup.numerics != "portable":
            return (
                f"{opening} invariant numerics repeat only on the same hardware and software."
                f"{facts}\nUse like devices, or portable numerics."
            )
        return (
            f"{opening} it gives other bits than the first. Its context selects other RoPE "
            "frequencies, or greta or the model has changed; name a context, or start again"
        )

    def _keep_up(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            for _ in range(max(1, self._news.qsize())):
                self._news.get()
            if self._closed.is_set():
                return
            began = time.monotonic()
            try:
                self._write()
            except Error as error:
                say_once(f"greta: {error}; the answers are kept, and it will be tried again")
                self._news.put(None)
            pause = max(_LEAST_PAUSE, _PAUSE_FACTOR * (time.monotonic() - began))

    def _write(self) -> None:
        with self._lock:
            entries = [entry for each in self._transcripts[:] if (entry := each.entry())]
            if self._setup and entries and entries != self._written:
                machine = {**self._setup.machine, **self._of_grammars}
                file.write(self.path, replace(self._setup, machine=machine), entries)
                self._written, self.answers = entries, len(entries)
