"""OpenAI's /v1/completions."""

from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from greta.llm.engine import Job, Scored, Update
from greta.llm.engine.job import MAX_ALTERNATIVES
from greta.llm.tokenizer import Detokenizer, Tokenizer
from greta.serve.http.apis.choices import IMPOSSIBLE, Choice, Choices, ChoicesBody
from greta.serve.http.bodies import parse, prompts_of, refusing
from greta.serve.http.intake import Intake
from greta.serve.http.task import Json


class Body(ChoicesBody):
    unsupported = {
        **ChoicesBody.unsupported,
        **refusing("put the model's fill-in-the-middle tokens in the prompt", "suffix"),
    }

    prompt: Any
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Annotated[int | None, BeforeValidator(lambda v: None if v is False else v)] = Field(
        None, ge=0, le=MAX_ALTERNATIVES
    )


def read(intake: Intake, data: bytes) -> Choices:
    body, prompter = parse(Body, data), intake.prompter
    prompts, scored = prompts_of(body.prompt, "prompt"), body.logprobs is not None
    intake.check_count(len(prompts) * body.n)
    sampling = body.sampling_of_choices(
        prompter, logprobs=scored, top_logprobs=body.logprobs, prompt_logprobs=scored and body.echo
    )
    texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
    jobs: list[Job] = []
    for prompt, text in zip(prompts, texts, strict=True):
        bare = text is not None and not body.add_special_tokens
        job = prompter.job(prompter.text.encode_bare(text or "") if bare else prompt, sampling)
        jobs += [job._replace(choice=choice) for choice in range(body.n)]
    jobs = intake.bounded(jobs)
    speller = prompter.tokenizer if body.echo or scored else None
    echoes = [_echoed(jobs[i * body.n], speller, text) for i, text in enumerate(texts)]
    choices = [
        TextChoice(job, prompter.tokenizer, echoes[i // body.n], body.echo)
        for i, job in enumerate(jobs)
    ]
    return Choices(body, choices, "text_completion", "cmpl-")


def _echoed(job: Job, tokenizer: Tokenizer | None, text: str | None) -> tuple[str, list[int]]:
    """The prompt's text, and the offset of each token in it. `text` is the client's, if any."""
    spelt = [""] * len(job.prompt)
    if tokenizer:
        spelt = list(map(Detokenizer(tokenizer, [], tokenizer.controls).push, job.prompt))
        if text is not None and not text.startswith(spelt[0]):
            spelt[0] = ""  # a start token that the tokenizer has added
    return "".join(spelt) if text is None else text, [0, *accumulate(map(len, spelt[:-1]))]


class TextChoice(Choice):
    def __init__(
        self, job: Job, tokenizer: Tokenizer | None, echoed: tuple[str, list[int]], echo: bool
    ) -> None:
        super().__init__(job, tokenizer)
        self._echo = echo
        self._prompt_scores: list[Scored] = []
        self._detokenizer = tokenizer and Detokenizer(tokenizer, job.prompt)
        self._prompt, self._prompt_offsets = echoed
        self._offset = len(self._prompt)

    def pieces(self, update: Update) -> list[Json]:
        if update.tokens or update.outcome:
            return [self.whole(update)]
        self._prompt_scores += update.prompt_scores
        return []

    def whole(self, update: Update) -> Json:
        echo, self._echo = self._echo, False
        logprobs = None
        if self.job.sampling.logprobs:
            tokens, offsets = list(update.tokens), list(map(self._advance, update.tokens))
            scores: list[Scored | None] = list(update.scores)
            if echo:
                tokens, offsets = self.job.prompt + tokens, self._prompt_offsets + offsets
                scores = [None, *self._prompt_scores, *update.prompt_scores, *scores]
            logprobs = {
                "tokens": [self._spell(token)[0] for token in tokens],
                "token_logprobs": [s and max(s.logprob, IMPOSSIBLE) for s in scores],
                "top_logprobs": [
                    s and self._top(t, s) for t, s in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets,
            }
        text = self._prompt + update.text if echo else update.text
        return {"text": text, "logprobs": logprobs, "finish_reason": update.outcome}

    def _advance(self, token: int) -> int:
        offset = self._offset
        self._offset += len(self._detokenizer.push(token)) if self._detokenizer else 0
        return offset

    def _top(self, token: int, score: Scored) -> dict[str, float]:
        """The top log probabilities, with the token's own. Of two equal strings, the likelier
        stays."""
        top: dict[str, float] = {}
        for other, logprob in (score.alternatives | {token: score.logprob}).items():
            top.setdefault(self._spell(other)[0], max(logprob, IMPOSSIBLE))
        return top
