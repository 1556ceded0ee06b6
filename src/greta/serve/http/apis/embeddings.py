"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from greta.dtypes import Array
from greta.llm.engine import Job, Update
from greta.llm.pooling import unit
from greta.serve.http.bodies import Object, parse, prompts_of, refusing
from greta.serve.http.errors import Refusal
from greta.serve.http.intake import Intake
from greta.serve.http.task import Json, Task


class Body(Object):
    unsupported = {
        **refusing("shorten the input", "truncate_prompt_tokens", truncate=False),
        **refusing("send token ids as input", add_special_tokens=True),
        **refusing("the checkpoint decides it", "normalize", "embd_normalize", "pooling"),
    }

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


def read(intake: Intake, data: bytes) -> "Embeddings":
    body, prompter = parse(Body, data), intake.prompter
    texts = prompts_of(body.input, "input")
    intake.check_count(len(texts))
    jobs = [prompter.embedding_job(text) for text in texts]
    if (body.dimensions or 0) > (size := prompter.config.hidden):
        problem = f"dimensions is {body.dimensions}, but the model's embeddings have {size}"
        raise Refusal(400, problem, param="dimensions")
    return Embeddings(body, jobs)


class Embeddings(Task):
    def __init__(self, body: Body, jobs: Sequence[Job]) -> None:
        super().__init__(jobs)
        self._body = body

    def whole(self, updates: Sequence[Sequence[Update]]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(own[-1].embedding)}
            for index, own in enumerate(updates)
        ]
        return {
            "object": "list",
            "data": data,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
        }

    def _encoded(self, vector: Array | None) -> object:
        assert vector is not None
        if (self._body.dimensions or len(vector)) < len(vector):
            vector = unit(vector[: self._body.dimensions])
        if self._body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
