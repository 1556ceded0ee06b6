"""Speculative decoding that gives the same bits as plain decoding.

A drafter proposes a request's next tokens, and a decode step verifies each draft as one more row. A
row's logits do not depend on the rest of the batch, and sampling uses only the seed and the
position. So if a row samples the drafted token, the next row equals what the next step would have
computed. This package only decides which drafts are worth a row, and cannot change an answer.
"""

from greta.llm.engine.speculation.speculator import Speculator

__all__ = ["Speculator"]
