"""Speculative decoding that changes no bit.

A drafter guesses a request's next tokens, and a decode step takes each guess as one more row. A
row's bits do not depend on the others, and its draw depends only on the seed and the position. So
where a row draws the very token that was guessed, the next row is what the next step would have
been. Nothing here can alter an answer: it only decides which guesses are worth a row.
"""

from greta.llm.engine.speculation.speculator import Speculator

__all__ = ["Speculator"]
