"""Reasoning and tool-call parsers, and the grammars that constrain an answer to their syntax."""

from greta.llm.dialects.forms import AnswerFormat, Dialect, Function
from greta.llm.dialects.known import choose
from greta.llm.dialects.parts import Message, Part
from greta.llm.dialects.reader import Reader

__all__ = ["AnswerFormat", "Dialect", "Function", "Message", "Part", "Reader", "choose"]
