"""`greta run`."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from greta.cli import options, profiling, terminal
from greta.errors import InvalidArgument
from greta.llm import DEFAULT_MODEL, LLM, template
from greta.llm.client import Client
from greta.llm.conversation import Conversation
from greta.llm.engine import Sampling


def run(
    prompt: Annotated[str | None, Argument(help="Piped input is added to it.")] = None,
    model: options.Model = DEFAULT_MODEL,
    device: options.Device = "auto",
    revision: options.Revision = None,
    quantize: options.Quantize = None,
    numerics: options.Numerics = "invariant",
    context: Annotated[
        int | None, Option(help="The most tokens of a chat; by default, what fits.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens of an answer.")] = None,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0,
    top_k: Annotated[int, Option(help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, Option(help="Draw from this much of the probability.")] = 1,
    min_p: Annotated[float, Option(help="Skip tokens this much less likely than the best.")] = 0,
    seed: Annotated[int, Option(help="The same seed gives the same answer.")] = 0,
    locked: options.Locked = False,
    profile: options.Profile = None,
    receipt: Annotated[
        Path | None, Option(metavar="FILE", help="Record the run, for `greta check --receipt`.")
    ] = None,
) -> None:
    """Answer a prompt, or with none, chat."""
    sampling: dict[str, Any] = vars(
        Sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
        )
    )
    chatting = prompt is None and terminal.interactive()
    piped = terminal.piped_text(patience=None if prompt is None else 2)
    question = "\n\n".join(filter(None, [prompt, piped]))
    if not chatting and not question.strip():
        raise InvalidArgument("the prompt is empty; give one as an argument or on standard input")

    profiled = profiling.into(profile)
    template.prepare()  # Its process starts while this one needs only one core.
    if receipt is not None:
        from greta.cli import receipts  # Other runs start sooner without it.

        receipts.check_writable(receipt)
    if locked:
        from greta import lock  # Other runs start sooner without it.

        lock.enforce(model, revision, device, numerics, quantize)
    loading: dict[str, Any] = dict(revision=revision, quantize=quantize, numerics=numerics)
    with terminal.loading_bar():
        llm = LLM(model, device, context=context, max_batch=1, **loading)
    terminal.notice(f"{llm.name} on {llm.device.id} ({llm.device.name}), context {llm.context:,}")
    recording: AbstractContextManager[Client] = nullcontext(llm)
    if receipt is not None:
        recording = receipts.into(receipt, llm, Sampling(**sampling), revision, numerics, quantize)
    with recording as client, profiled:
        conversation = Conversation(client, system, terminal.notice, **sampling)
        if chatting:
            _chat(conversation)
        else:
            _print(conversation.reply(question))


def _chat(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (Importing it gives input() line editing.)
    terminal.notice("Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            question = _ask()
        except EOFError:
            terminal.notice("")
            return
        try:
            if question.strip():
                _print(conversation.reply(question))
        except KeyboardInterrupt:
            print()
        except InvalidArgument as error:
            terminal.notice(f"greta: {error}")


def _ask() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _print(pieces: Iterator[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
