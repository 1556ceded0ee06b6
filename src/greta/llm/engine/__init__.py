"""The continuous-batching engine. Start at `loop`, which drives the rest.

A `Job` is the input for one sequence, and a `Request` is its state in the engine. `scheduler` picks
each step's batch, `cache_manager` and `pages` manage the KV cache, and `runner` runs the batch as
a `step`.
"""

from greta.llm.engine.job import Job, Sampling, Scored, Update
from greta.llm.engine.loop import Engine
from greta.llm.engine.request import Request

__all__ = ["Engine", "Job", "Request", "Sampling", "Scored", "Update"]
