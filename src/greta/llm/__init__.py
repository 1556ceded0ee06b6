"""Language models: checkpoint, then model, then engine."""

from greta.llm.api import DEFAULT_MODEL, LLM
from greta.llm.client import Completion

__all__ = ["DEFAULT_MODEL", "LLM", "Completion"]
