"""What single families' chat templates need, beyond the repairs that any template may get.

Each function recognises its family itself, and returns every other model's input unchanged.
"""

from collections.abc import Callable, Sequence

from greta.llm.repairs import Turn, joined


def reasoning_as_field(source: str, turn: Turn) -> Turn:
    """gpt-oss reads reasoning from `thinking`, and rejects a call that has both it and content."""
    reasoning = turn.get("reasoning_content")
    if not reasoning or "message.thinking" not in source or "reasoning_content" in source:
        return turn
    if "tool_calls" not in turn:
        return turn | {"thinking": reasoning}
    return turn | {"thinking": joined(reasoning, turn["content"]), "content": ""}


def reasoning_as_block(source: str, turn: Turn) -> Turn:
    """Mistral reads reasoning from a block of the content. This must follow every change that
    takes the content for a string."""
    reasoning = turn.get("reasoning_content")
    if not reasoning or "block['thinking']" not in source:
        return turn
    thinking = {"type": "thinking", "thinking": reasoning}
    return turn | {"content": [thinking, {"type": "text", "text": turn["content"]}]}


def with_open_turn(
    ids: list[int], token_id: Callable[[str], int | None], encode: Callable[[str], Sequence[int]]
) -> list[int]:
    """A prompt that ends in a tool's result, with the model's turn open.

    If the call came with content, Gemma 4 closes the turn after the result and opens no new one.
    """
    opening, closing = token_id("<|turn>"), token_id("<turn|>")
    marks = [at for at, id in enumerate(ids) if id in (opening, closing)]
    if not marks or ids[marks[-1]] == opening:
        return ids
    at = marks[-1] + 2  # after the line break
    return [*ids[:at], *encode("<|turn>model\n"), *ids[at:]]
