"""Continuous batching: what is asked (`job`), what runs (`scheduler`), and how (`runner`)."""

from greta.llm.engine.job import Job, Sampling, Scored, Update
from greta.llm.engine.loop import Engine
from greta.llm.engine.request import Request

__all__ = ["Engine", "Job", "Request", "Sampling", "Scored", "Update"]
