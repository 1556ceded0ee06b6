"""Turns a request's prompts and chats into jobs, within the limits for one request."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from greta.errors import ModelError
from greta.llm.chat import Chat
from greta.llm.engine import Job, Sampling
from greta.llm.prompter import Prompter
from greta.serve.http.errors import Refusal

# Limits for one request.
_MAX_TOKENS, _MAX_LOGPROBS, _MAX_PROMPT_TOKENS = 1 << 19, 1 << 17, 1 << 22
_MAX_COUNTED = 1 << 18  # tokens of a text that is only to be tokenized
_MAX_MESSAGES, _MAX_TOOLS = 4096, 1024


class Intake:
    """Makes jobs within the server's limits. This tokenizes, so it runs off the event loop."""

    def __init__(self, prompter: Prompter, most: int) -> None:
        """`most` is how many sequences one request may ask for."""
        self.prompter, self._most = _within(prompter, prompter.context), most
        # This prompter only counts tokens, so it accepts texts longer than the context.
        self.counter = _within(prompter, max(2 * prompter.context, _MAX_COUNTED))

    def chat(self, chat: Chat, sampling: Sampling, n: int = 1) -> tuple[list[Job], date | None]:
        """A job for each of `n` answers, and the date that the server has given the template."""
        self.prompter.check_generates()
        today = None if chat.variables.get("today") is not None else date.today()
        dated = {**chat.variables, "today": today.isoformat()} if today else chat.variables
        chat = replace(self.templated(chat), variables=dated)
        try:
            job = chat.job(self.prompter, sampling)
        except ModelError as error:  # Templates fail on messages that they did not foresee.
            raise Refusal(400, str(error), param="messages") from None
        return self.bounded([job._replace(choice=choice) for choice in range(n)]), today

    def templated(self, chat: Chat) -> Chat:
        if not self.prompter.text.can_chat:
            raise ModelError(f"{self.prompter.name} has no chat template; use /v1/completions")
        for name, most in (("messages", _MAX_MESSAGES), ("tools", _MAX_TOOLS)):
            if (count := len(getattr(chat, name))) > most:
                problem = f"there are {count:,} {name}, over the limit of {most:,}"
                raise Refusal(400, problem, "request_too_large", name)
        return chat

    def check_count(self, sequences: int) -> None:
        if sequences > self._most:
            raise Refusal(
                400,
                f"the request asks for {sequences} answers, but a worker's batch and queue hold "
                f"{self._most}; split it",
                "too_many_sequences",
            )

    def bounded(self, jobs: Sequence[Job]) -> list[Job]:
        """An answer is held in memory until its client has read it, so its size is limited. The
        limit also serves as `max_tokens` if the client gave none."""
        sampling = jobs[0].sampling
        most, what, each = _MAX_TOKENS, "tokens", 1
        if sampling.logprobs:
            most, what, each = _MAX_LOGPROBS, "log probabilities", 1 + sampling.top_logprobs
        echoed = sum(len(job.prompt) for job in jobs) if sampling.prompt_logprobs else 0
        if sampling.max_tokens is None:
            share = max(1, (most // each - echoed) // len(jobs))
            jobs = [job._replace(limit=min(job.limit, share)) for job in jobs]
        if (asked := each * (echoed + sum(job.limit for job in jobs))) > most:
            problem = f"the request may make {asked:,} {what}, over the limit of {most:,}; split it"
            raise Refusal(400, problem, "answer_too_large")
        if (tokens := sum(len(job.prompt) for job in jobs)) > _MAX_PROMPT_TOKENS:
            problem = (
                f"the request's answers have prompts of {tokens:,} tokens in all, over the limit "
                f"of {_MAX_PROMPT_TOKENS:,}; split it"
            )
            raise Refusal(400, problem, "request_too_large")
        return list(jobs)


def _within(prompter: Prompter, tokens: int) -> Prompter:
    return replace(prompter, tokenizer=prompter.tokenizer and prompter.tokenizer.within(tokens))
