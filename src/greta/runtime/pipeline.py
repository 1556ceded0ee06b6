"""Graphs on several streams, each of which consumes the output of the one before it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from greta.runtime.bridge import Bridge
from greta.runtime.graph import Graph
from greta.runtime.stream import Stream


class Leg(NamedTuple):
    """One graph of a pipeline, with its stream."""

    stream: Stream
    graph: Graph
    bridge: Bridge | None  # holds the previous leg's output


class Pipeline:
    """A sequence of legs, launched by `start` and then `finish`.

    Only `finish` may block on a leg of the same launch, so the caller can do other work in between.

    Launches of two pipelines overlap: an early leg of one runs beside a late leg of the other.
    """

    def __init__(self, legs: Sequence[Leg]) -> None:
        self.legs = legs
        # A leg follows the one before it. The first leg that writes a bridge also waits until the
        # previous launch has read that bridge for the last time.
        readers = {leg.bridge: leg for leg in legs}
        self._follows: list[list[Leg]] = [[], *([leg] for leg in legs[:-1])]
        for follows, following in zip(self._follows, legs[1:], strict=False):
            if reader := readers.pop(following.bridge, None):
                follows.append(reader)
        # For each leg, whether the host has to wait for it before it can queue the next.
        dispatchers = (leg.stream.device._dispatcher for leg in legs)
        self._awaited = [*(not a.shares_events_with(b) for a, b in pairwise(dispatchers)), False]
        self._unblocked = self._awaited.index(True) + 1 if any(self._awaited) else len(legs)

    def start(self) -> None:
        """Queue the legs up to the first for which the host has to wait."""
        for index in range(self._unblocked):
            self._launch(index, awaited=False)

    def finish(self) -> None:
        """Queue the remaining legs."""
        for index in range(self._unblocked, len(self.legs)):
            self._launch(index, self._awaited[index])

    def _launch(self, index: int, awaited: bool) -> None:
        (stream, graph, bridge), after = self.legs[index], []
        for other in self._follows[index]:
            if point := other.graph._last_launch:
                after += stream._behind(other.stream.device, point)
        if bridge:
            bridge.deliver()
        graph._submit(stream, after, awaited)
