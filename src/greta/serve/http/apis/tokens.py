"""/tokenize, /detokenize and /tokenizer_info, in the form that vLLM gave them."""

from pydantic import AliasChoices, Field, StrictInt

from greta.serve.http.apis import chat
from greta.serve.http.bodies import Object, parse
from greta.serve.http.errors import Refusal
from greta.serve.http.intake import Intake
from greta.serve.http.task import Json


class TokenizeBody(Object):
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    messages: list[object] = []
    add_special_tokens: bool = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class DetokenizeBody(Object):
    tokens: list[StrictInt] = []


def tokenize(intake: Intake, data: bytes) -> Json:
    body, prompter = parse(TokenizeBody, data), intake.counter
    if body.messages:
        ids, _ = intake.templated(parse(chat.Body, data).as_chat()).prompt(prompter)
    elif body.prompt is None:
        raise Refusal(400, "prompt is missing; give it, or messages", param="prompt")
    elif body.add_special_tokens:
        ids = prompter.text.encode(body.prompt)
    else:
        ids = prompter.text.encode_bare(body.prompt)
    return {"tokens": ids, "count": len(ids), "max_model_len": prompter.context}


def detokenize(intake: Intake, data: bytes) -> Json:
    ids = parse(DetokenizeBody, data).tokens
    intake.prompter.check_known(ids, "tokens")
    return {"prompt": intake.prompter.text.decode(ids, controls=True)}


def tokenizer_info(intake: Intake, data: bytes) -> Json:
    tokenizer = intake.prompter.text
    usual = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
    return {**usual, **tokenizer.special, "chat_template": tokenizer.template_source}
