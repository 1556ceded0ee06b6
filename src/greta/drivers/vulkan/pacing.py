"""Cutting work into submissions that end well before the kernel driver's watchdog fires.

amdgpu resets the GPU when one submission runs for a few seconds, which a long prompt on an APU
easily does. Time is estimated from each command's FLOPs and bytes, at pessimistic rates.
"""

from dataclasses import dataclass
from typing import NamedTuple

from greta.drivers.commands import Command, Launch, Span, Stages

SUBMISSION_SECONDS = 0.5
_WORKGROUP_BYTES = 1 << 20  # A copy or a fill counts as workgroups of this size.


@dataclass(frozen=True)
class Pace:
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, command: Command) -> float:
        if isinstance(command, Launch):
            return command.flops / self.flops_per_second + command.nbytes / self.bytes_per_second
        return 2 * command.destination.size / self.bytes_per_second


DISCRETE = Pace(1e12, 100e9)
INTEGRATED = Pace(0.2e12, 20e9)


class Piece(NamedTuple):
    """A range of a command's workgroups, starting at `first`."""

    command: Command
    first: int
    workgroups: int
    barrier: bool  # whether earlier pieces of the submission must finish first

    @property
    def last(self) -> bool:
        return self.first + self.workgroups == _workgroups(self.command)

    def within(self, span: Span) -> Span:
        """Its part of a copy's or a fill's bytes."""
        start = span.start + self.first * _WORKGROUP_BYTES
        return Span(
            span.allocation, start, min(span.stop, start + self.workgroups * _WORKGROUP_BYTES)
        )


def _workgroups(command: Command) -> int:
    if isinstance(command, Launch):
        return command.workgroups
    return -(-command.destination.size // _WORKGROUP_BYTES)


def into_submissions(stages: Stages, pace: Pace, max_groups: int) -> list[list[Piece]]:
    submissions: list[list[Piece]] = [[]]
    spent = 0.0
    for stage in stages:
        barrier = True
        for command in filter(_workgroups, stage):  # Vulkan has no empty copy or fill.
            workgroups = _workgroups(command)
            each = max(pace.seconds(command) / workgroups, 1e-12)
            step = min(max_groups, max(1, int(SUBMISSION_SECONDS / each)))
            if isinstance(command, Launch) and command.geometry:
                step = workgroups
            for first in range(0, workgroups, step):
                count = min(step, workgroups - first)
                if submissions[-1] and spent + count * each > SUBMISSION_SECONDS:
                    submissions.append([])
                    spent = 0.0
                submissions[-1].append(
                    Piece(command, first, count, barrier and bool(submissions[-1]))
                )
                spent += count * each
                barrier = False
    return submissions
