"""`greta run`."""

from contextlib import nullcontext
from typing import Annotated, Any

from typer import Argument, Option

from greta.cli import dialogue, options, profiling, receipts, terminal
from greta.errors import InvalidArgument
from greta.llm import DEFAULT_MODEL, LLM, template
from greta.llm.conversation import Conversation
from greta.llm.engine import Sampling

_BY_DEFAULT = "By default, what the model recommends, or else"


def run(
    prompt: Annotated[str | None, Argument(help="Piped input is added to it.")] = None,
    model: options.ModelUnlessLocked = None,
    device: options.Device = "auto",
    split: options.Split = None,
    layers: options.Layers = None,
    experts_device: options.ExpertsDevice = None,
    revision: options.Revision = None,
    quantize: options.Quantize = None,
    cache_format: options.CacheFormat = None,
    numerics: options.Numerics = "invariant",
    speculate: options.Speculate = "auto",
    context: Annotated[
        int | None, Option(help="The most tokens of a chat; by default, what fits.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens of an answer.")] = None,
    temperature: Annotated[
        float | None, Option(help=f"0 always takes the likeliest token. {_BY_DEFAULT} 0.")
    ] = None,
    top_k: Annotated[
        int | None, Option(help=f"Draw from this many tokens. {_BY_DEFAULT} 0, for all.")
    ] = None,
    top_p: Annotated[
        float | None, Option(help=f"Draw from this much of the probability. {_BY_DEFAULT} 1.")
    ] = None,
    min_p: Annotated[
        float | None,
        Option(help=f"Skip tokens this much less likely than the best. {_BY_DEFAULT} 0."),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same answer.")] = 0,
    no_think: Annotated[
        bool, Option("--no-think", help="Have a reasoning model answer at once.")
    ] = False,
    locked: options.Locked = False,
    no_graphs: options.NoGraphs = False,
    profile: options.Profile = None,
    receipt: options.Receipt = None,
) -> None:
    """Answer a prompt, or with none, chat."""
    named = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    named |= dict(max_tokens=max_tokens, seed=seed)
    Sampling.of(named)  # A mistake shows before the model loads.
    chatting = prompt is None and terminal.interactive()
    piped = terminal.piped_text(patience=None if prompt is None else 2)
    question = "\n\n".join(filter(None, [prompt, piped]))
    if not chatting and not question.strip():
        raise InvalidArgument("the prompt is empty; give one as an argument or on standard input")

    profiled = profiling.into(profile)
    template.prepare()  # Start the template process now, while this one uses only one core.
    placing: dict[str, Any] = dict(split=split, layers=layers, experts_device=experts_device)
    placing |= dict(device=device)
    if locked:
        from greta import lock  # Other runs start sooner without it.

        asked = lock.Run("auto", model, revision, numerics, quantize, cache_format)
        found = lock.completed(asked._replace(**placing))
        lock.enforce(found._replace(model=found.model or DEFAULT_MODEL))
        _, model, revision, numerics, quantize, cache_format, *_ = found
        placing = found.placing
    loading: dict[str, Any] = dict(revision=revision, quantize=quantize, numerics=numerics)
    loading |= dict(cache_format=cache_format, speculate=speculate, receipt=receipt, **placing)
    with terminal.loading_bar():
        loading |= dict(context=context, max_batch=1, graphs=False if no_graphs else None)
        llm = LLM(DEFAULT_MODEL if model is None else model, **loading)
    terminal.notice(f"{llm.name} on {llm._placement}, context {llm.context:,}")
    if llm._suggests_tuning():
        terminal.suggest_tuning(llm.name, llm.device.id)
    sampling = Sampling.of(llm._prompter.with_recommended(named))
    with receipts.closing(llm, receipt) if receipt else nullcontext(), profiled:
        thinking = False if no_think else None
        conversation = Conversation(llm, system, terminal.notice, sampling, thinking)
        if chatting:
            dialogue.chat(conversation)
        else:
            dialogue.answer(conversation, question)
