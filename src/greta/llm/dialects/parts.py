"""The parser's output: parts as an answer streams, and the message that they add up to."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["reasoning", "content", "call", "arguments", "complete", "broken"]


class Part(NamedTuple):
    """A call is "call", then "arguments" in pieces, then "complete" or "broken".

    The arguments are a prefix of a JSON object, and get the closing brace only once the call is
    complete, so that no client can run a broken call. A broken call's text follows as content.
    """

    kind: Kind
    text: str = ""  # of a "call", the function's name
    id: str = ""  # of a "call"


def joined(parts: Iterable[Part]) -> Iterator[Part]:
    """Merge adjacent parts of the same kind."""
    for kind, group in groupby(parts, lambda part: part.kind):
        first, *others = group
        yield Part(kind, first.text + "".join(part.text for part in others), first.id)


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON

    def as_dict(self, parsed: bool) -> dict[str, Any]:
        """Templates take the arguments as an object, and OpenAI's API as its text."""
        arguments = json.loads(self.arguments) if parsed else self.arguments
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class Message:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Message":
        message = cls()
        for kind, text, id in joined(parts):
            match kind:
                case "reasoning":
                    message.reasoning += text
                case "content":
                    message.content += text
                case "call":
                    message.calls.append(ToolCall(id, text))
                case "arguments":
                    message.calls[-1].arguments += text
                case "broken":
                    message.calls.pop()
        return message
