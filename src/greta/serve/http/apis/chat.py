"""OpenAI's /v1/chat/completions."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from greta.llm.chat import Chat, Effort, Mode, reader_of
from greta.llm.dialects import Message as Reading
from greta.llm.engine import Job, Update
from greta.llm.engine.job import MAX_ALTERNATIVES
from greta.llm.tokenizer import Tokenizer
from greta.serve.http.apis.choices import IMPOSSIBLE, Choice, Choices, ChoicesBody
from greta.serve.http.bodies import Function, Listed, Object, parse, refusing, text_of
from greta.serve.http.errors import Refusal
from greta.serve.http.intake import Intake
from greta.serve.http.task import Json


class Tool(Object):
    type: Literal["function"] = "function"
    function: Function


class Allowance(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = []


class AllowedTools(Object):
    allowed_tools: Allowance


class CalledFunction(Object):
    name: str
    arguments: Any = ""


class ToolCall(Object):
    id: str = ""
    function: CalledFunction


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Listed[Any] = []
    refusal: str = ""
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_calls: list[ToolCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    def as_turn(self, index: int) -> Json:
        older = [ToolCall(function=self.function_call)] if self.function_call else []
        return {
            "role": "tool" if self.role == "function" else self.role,
            "content": text_of(self.content, f"messages.{index}.content") or self.refusal,
            "tool_calls": [call.model_dump() for call in self.tool_calls or older],
            **self.model_dump(
                include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
            ),
        }


class Reasoning(Object):
    """The reasoning options, in the forms that gateways to several APIs accept."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    limit: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )

    @property
    def wanted(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class Body(ChoicesBody):
    unsupported = {
        **ChoicesBody.unsupported,
        **refusing("/v1/completions has it", echo=False, add_special_tokens=False),
        **refusing("send them as tools", "functions", function_call=("none", "auto")),
        **refusing("the server uses the model's own", "chat_template"),
        **refusing("give them in chat_template_kwargs", "documents"),
        **refusing("the model only writes text", "audio", "web_search_options"),
        **refusing("ask for it in the prompt", verbosity="medium"),
    }

    messages: list[Message]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required", "any", ""] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = Field(
        None, validation_alias=AliasChoices("enable_thinking", "think")
    )
    reasoning: Reasoning = Field(
        Reasoning(), validation_alias=AliasChoices("reasoning", "thinking")
    )
    thinking_token_budget: int | None = Field(None, ge=-1)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def as_chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true"
            raise Refusal(400, problem, param="continue_final_message")
        (mode, allowed), budget = self._choice(), self.thinking_token_budget
        opening = self.model_dump(include={"add_generation_prompt"}, exclude_none=True)
        return Chat(
            messages=[message.as_turn(index) for index, message in enumerate(self.messages)],
            tools=[tool.function.as_tool() for tool in self.tools],
            mode=mode,
            allowed=allowed and [tool.function.name for tool in allowed],
            parallel=self.parallel_tool_calls,
            variables=opening | self.chat_template_kwargs,
            thinking=self.reasoning.wanted
            if self.enable_thinking is None
            else self.enable_thinking,
            effort=self.reasoning_effort or self.reasoning.effort,
            reasoning_limit=self.reasoning.limit if budget in (None, -1) else budget,
            continues=self.continue_final_message,
        )

    def _choice(self) -> tuple[Mode, Any]:
        match self.tool_choice:
            case AllowedTools(allowed_tools=allowance):
                return allowance.mode, allowance.tools
            case Tool() as tool:
                return "required", [tool]
            case "required" | "any":
                return "required", None
        return "none" if self.tool_choice == "none" else "auto", None


def read(intake: Intake, data: bytes) -> Choices:
    body = parse(Body, data)
    intake.check_count(body.n)
    sampling = body.sampling_of_choices(
        intake.prompter, logprobs=body.logprobs, top_logprobs=body.top_logprobs
    )
    jobs, today = intake.chat(body.as_chat(), sampling, body.n)
    choices = [ChatChoice(job, intake.prompter.text) for job in jobs]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Choices(body, choices, kind, "chatcmpl-", today)


class ChatChoice(Choice):
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        super().__init__(job, tokenizer)
        self._reader = reader_of(job)
        self._begun = False
        self._announced = 0  # how many calls have been announced

    def pieces(self, update: Update) -> list[Json]:
        """As OpenAI sends them: the role, then text and calls, then the reason, each by itself."""
        deltas: list[Json] = []
        for kind, text, id in self._reader.push(update.text, last=update.outcome is not None):
            self._announced += kind == "call"
            call = {"index": self._announced - 1}
            match kind:
                case "reasoning":
                    deltas.append({"reasoning_content": text})
                case "content":
                    deltas.append({"content": text})
                case "call":
                    function = {"name": text, "arguments": ""}
                    named = {"id": id, "type": "function", "function": function}
                    deltas.append({"tool_calls": [call | named]})
                case "arguments":
                    deltas.append({"tool_calls": [call | {"function": {"arguments": text}}]})
        if update.scores and not deltas:
            deltas.append({"content": ""})

        def piece(delta: Json, logprobs: object = None, reason: object = None) -> Json:
            return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}

        pieces = [] if self._begun else [piece({"role": "assistant", "content": ""})]
        self._begun = True
        pieces += [piece(d, None if i else self._logprobs(update)) for i, d in enumerate(deltas)]
        return [*pieces, piece({}, reason=self._reason(update))] if update.outcome else pieces

    def whole(self, update: Update) -> Json:
        read = Reading.of(self._reader.push(update.text, last=True))
        message: Json = {"role": "assistant", "content": read.content, "refusal": None}
        if read.reasoning:
            message["reasoning_content"] = read.reasoning
        if read.calls:
            calls = [call.as_dict(parsed=False) for call in read.calls]
            message |= {"content": read.content or None, "tool_calls": calls}
        logprobs, reason = self._logprobs(update), self._reason(update)
        return {"message": message, "logprobs": logprobs, "finish_reason": reason}

    def _reason(self, update: Update) -> object:
        return "tool_calls" if self._reader.calls and update.outcome == "stop" else update.outcome

    def _logprobs(self, update: Update) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            spelling, data = self._spell(token)
            return {"token": spelling, "logprob": max(logprob, IMPOSSIBLE), "bytes": list(data)}

        if not self.job.sampling.logprobs:
            return None
        content = [
            entry(token, own) | {"top_logprobs": [entry(*pair) for pair in others.items()]}
            for token, (own, others) in zip(update.tokens, update.scores, strict=True)
        ]
        return {"content": content, "refusal": None}
