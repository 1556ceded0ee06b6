"""`greta.LLM`."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

from greta.dtypes import Array
from greta.errors import Closed, InvalidArgument, ModelError
from greta.intents.base import Numerics, check_numerics
from greta.llm.engine import Engine
from greta.llm.loading import ModelName, load
from greta.llm.request import Request, Sampling
from greta.llm.tokenizer import Detokenizer, Messages, Tokenizer
from greta.runtime.closing import Closing
from greta.runtime.device import Device
from greta.runtime.device import device as open_device

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Prompt: TypeAlias = str | Sequence[int]


@dataclass(frozen=True)
class Completion:
    text: str  # empty if the model has no tokenizer
    token_ids: list[int]  # with the stop token, if one ended it
    logprobs: list[float] | None  # one a token, if asked for
    finish_reason: Literal["stop", "length"]


class LLM(Closing):
    """A language model on a device, from a GGUF file, a folder or a name on the Hugging Face hub.

    `quantize`, "q8_0" or "q4_0", shrinks float weights as they load. `context` is the most tokens
    of a prompt and its answer: by default what fits, and at most 4,096 on shared memory.
    `prefill_chunk` is how many prompt tokens run at once. Neither of those two changes any bit.

    The generating methods take `max_tokens` (by default as many as fit), `temperature` (0, which
    is greedy), `top_k`, `top_p`, `min_p`, `seed` (0), `logprobs` and `ignore_eos`.
    """

    def __init__(
        self,
        model: ModelName = DEFAULT_MODEL,
        device: Device | str | Sequence[str] = "auto",
        *,
        numerics: Numerics = "invariant",
        revision: str | None = None,
        quantize: str | None = None,
        context: int | None = None,
        prefill_chunk: int = 512,
    ) -> None:
        check_numerics(numerics)
        self.device = open_device(device)
        loaded = load(
            model,
            self.device,
            revision=revision,
            quantize=quantize,
            context=context,
            prefill_chunk=prefill_chunk,
        )
        self.name, self.context, self._tokenizer = loaded.name, loaded.context, loaded.tokenizer
        self._open: Engine | None = Engine(
            loaded.model, loaded.cache_tokens, int(prefill_chunk), loaded.stop_tokens
        )

    def generate(self, prompts: Prompt | Sequence[Prompt], **sampling: Any) -> list[Completion]:
        """Continue each prompt, a text or a list of token ids. Several run as a batch."""
        listed = prompts.tolist() if isinstance(prompts, np.ndarray) else prompts
        single = not isinstance(listed, list | tuple) or any(
            isinstance(p, Integral) for p in listed[:1]
        )
        settings = _sampling(sampling)
        return self._complete(
            [self._request(p, settings) for p in ([listed] if single else listed)]
        )

    def chat(self, messages: Messages, **sampling: Any) -> Completion:
        """The assistant's next turn, for messages such as {"role": "user", "content": "Hello"}."""
        ids = self._text.encode_chat(messages)
        return self._complete([self._request(ids, _sampling(sampling))])[0]

    def stream(self, prompt: Prompt | Messages, **sampling: Any) -> Generator[str, None, None]:
        """The text of `generate` or `chat`, piece by piece. Closing the iterator stops the work."""
        is_chat = isinstance(prompt, list | tuple) and any(
            isinstance(item, Mapping) for item in prompt
        )
        ids = self._text.encode_chat(prompt) if is_chat else prompt  # type: ignore[arg-type]
        return self._stream(self._text, self._request(ids, _sampling(sampling)))

    def logits(self, token_ids: Sequence[int]) -> Array:
        """Float32 [tokens, vocabulary]: row i scores the token after token i."""
        return self._engine.logits(self._ids(token_ids, room=0))

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` gives a text, the model's start token included."""
        return self._text.encode(text)

    def close(self) -> None:
        """Free the weights and the cache."""
        self._open = None

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise Closed(f"the model {self.name} was used after it was closed")
        return self._open

    @property
    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(f"{self.name} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    def _ids(self, prompt: Any, room: int) -> list[int]:
        ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if not isinstance(ids, list | tuple | range) or not all(
            isinstance(i, Integral) for i in ids
        ):
            raise InvalidArgument(
                f"a prompt is a text or a list of token ids, not {prompt!r:.80}; messages go to "
                "chat()"
            )
        if not ids:
            raise InvalidArgument("the prompt is empty; it needs at least one token")
        vocabulary = self._engine.model.config.vocabulary
        if stray := [i for i in ids if not 0 <= i < vocabulary]:
            raise InvalidArgument(f"token id {stray[0]} is outside the vocabulary of {vocabulary}")
        if len(ids) + room > self.context:
            raise InvalidArgument(
                f"the prompt has {len(ids)} tokens, but the context of {self.context} takes at "
                "most "
                f"{self.context - room}; shorten it, or ask for a larger context"
            )
        return [int(i) for i in ids]

    def _request(self, prompt: Any, sampling: Sampling) -> Request:
        ids = self._ids(prompt, room=1)
        room = self.context - len(ids)
        limit = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        return Request(ids, sampling, limit, outcome=None if limit else "length")

    def _complete(self, requests: list[Request]) -> list[Completion]:
        engine = self._engine
        with engine.serving(requests):
            for request in requests:
                for _ in engine.tokens(request):
                    pass
        return [
            Completion(
                "".join(_pieces(self._tokenizer, r.prompt, iter(r.tokens)))
                if self._tokenizer
                else "",
                r.tokens,
                r.logprobs if r.sampling.logprobs else None,
                "stop" if r.outcome == "stop" else "length",
            )
            for r in requests
        ]

    def _stream(self, tokenizer: Tokenizer, request: Request) -> Generator[str, None, None]:
        engine = self._engine
        with engine.serving([request]):
            yield from _pieces(tokenizer, request.prompt, engine.tokens(request))


def _pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    detokenizer = Detokenizer(tokenizer, prompt)
    yield from filter(None, map(detokenizer.push, tokens))
    if rest := detokenizer.flush():
        yield rest


def _sampling(options: dict[str, Any]) -> Sampling:
    known = [field.name for field in fields(Sampling)]
    if unknown := options.keys() - set(known):
        raise InvalidArgument(f"there is no option {min(unknown)}; there are {', '.join(known)}")
    return Sampling(**options)
