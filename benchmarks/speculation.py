"""What speculation gains with real weights, and what a step pays for checking drafts.

python -m benchmarks.speculation gain --model NAME --speculate auto
python -m benchmarks.speculation cost --model random:8b:q4_k_m --device vulkan
"""

import argparse
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import greta
from benchmarks import record, report
from greta.diagnostics.random_model import is_random, random_checkpoint
from greta.llm.engine import Request, Sampling
from greta.llm.engine.speculation.guesses import Drafter, Guess, Quota

_PLAIN = "without drafts"
_PASSAGE = (
    "The ferry leaves the north pier at seven and reaches the island about two hours later. In "
    "winter the crossing is often rough, so passengers are asked to stay inside and to keep their "
    "luggage in the racks. A small cafe on the upper deck sells soup, bread and coffee. Bicycles "
    "travel free, but cars must be booked a day ahead. On the island a bus meets every ferry and "
    "runs along the coast to the lighthouse, where the path to the seal colony begins. The last "
    "ferry back leaves at six, and those who miss it can sleep at the hostel beside the harbour."
)
_CODE = '''def total_price(items, tax_rate, discount=0):
    """Add up the prices of the items, take off the discount and add the tax."""
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("a quantity cannot be negative")
        subtotal += item.price * item.quantity
    subtotal = max(subtotal - discount, 0)
    return round(subtotal * (1 + tax_rate), 2)
'''
PROMPTS = {
    "copy": [f"Repeat this text exactly, word for word:\n\n{_PASSAGE}"],
    "edit": [
        f"Rename the variable subtotal to amount, and print the whole function:\n\n{_CODE}",
        "Correct the spelling in this text, and change nothing else:\n\n"
        + _PASSAGE.replace("passengers", "passangers").replace("luggage", "lugage"),
    ],
    "ordinary": [
        "Why is the sky blue?",
        "Write a Python function that tests whether a number is prime.",
        "Write a short story about a dog who is afraid of the sea.",
        "What are three good habits for sleeping well?",
        "Write a polite email that asks my landlord to mend the heating.",
    ],
}


def _open(args: argparse.Namespace, speculate: str) -> greta.LLM:
    model, quantize = args.model, args.quantize
    if is_random(model):
        model, quantize = random_checkpoint(model, quantize), None
    options: dict[str, Any] = dict(context=args.depth + 1024, max_batch=1, speculate=speculate)
    return greta.LLM(model, args.device, quantize=quantize, **options)


def _name(args: argparse.Namespace) -> str:
    return ":".join(filter(None, [Path(args.model).name, args.quantize]))


def gain(args: argparse.Namespace) -> Iterator[record.Json]:
    """Compare speculation off and on, alternating answer by answer after graph capture.

    An answer's time is that of all its tokens, minus that of the first token alone.
    """
    plain, drafting = _open(args, "off"), _open(args, args.speculate)
    options = dict(temperature=args.temperature, logprobs=True)

    def answer(llm: greta.LLM, prompt: str, turn: int) -> tuple[greta.Completion, float]:
        messages, seconds = [{"role": "user", "content": prompt}], []
        for tokens in (1, 1, args.tokens):  # The first call leaves the prompt in the prefix cache.
            started = time.perf_counter()
            completion = llm.chat(messages, max_tokens=tokens, seed=turn, **options)
            seconds.append(time.perf_counter() - started)
        return completion, seconds[2] - seconds[1]

    drafting._engine.warm_up()
    answer(plain, "Hello", 0)
    sampled = f" at temperature {args.temperature:g}" if args.temperature else ""
    drafts = "" if args.speculate == "auto" else f" with {Path(args.speculate).name}"
    for kind in args.only:
        before = drafting.draft_tokens, drafting.draft_tokens_accepted
        rates_off, rates_on = [], []
        for turn in range(args.repeats):
            tokens, seconds_off, seconds_on = 0, 0.0, 0.0
            for prompt in PROMPTS[kind]:
                (want, off), (got, on) = (answer(llm, prompt, turn) for llm in (plain, drafting))
                if got != want:
                    raise AssertionError(f"drafts changed the answer to {prompt!r}")
                tokens += len(want.token_ids) - 1
                seconds_off, seconds_on = seconds_off + off, seconds_on + on
            rates_off.append(tokens / seconds_off)
            rates_on.append(tokens / seconds_on)
        work = f"{_name(args)}{drafts}/{kind}{sampled}"
        ours = record.figure("greta", work, rates_on)
        ours["drafts"] = drafting.draft_tokens - before[0]
        ours["accepted"] = drafting.draft_tokens_accepted - before[1]
        case = record.case("tokens/s", ours, record.figure(_PLAIN, work, rates_off))
        yield record.row(f"speculation/{work}", case)


class _Stubborn(Drafter):
    """It always guesses the same number of tokens."""

    sequences, priors, uses_device, count = 1, (1.0,), True, 0

    def guess(self, quotas: Mapping[Request, Quota]) -> dict[Request, list[Guess]]:
        return {request: [Guess(0, 0)] * self.count for request in quotas}

    def watch(self, running: Sequence[Request]) -> None:
        pass


def cost(args: argparse.Namespace) -> Iterator[record.Json]:
    """Steps with n drafts, beside steps with none, alternating and without overlap.

    A step's rate counts its n + 1 tokens, so the ratio is the gain if every draft were accepted.
    """
    llm, counts = _open(args, "lookup"), (0, 1, 2, 3, 4, 5, 7, 8, 11, 15)
    engine, drafter = llm._engine, _Stubborn()
    engine.speculator.drafter = drafter
    engine.speculator._choose = lambda chances: dict.fromkeys(chances, drafter.count)
    job = llm._prompter.job([i % 256 for i in range(args.depth)], Sampling(ignore_eos=True))
    (request,) = engine.requests([job], [len])
    engine.submit([request])

    def seconds(count: int) -> float:
        drafter.count, length, started = count, len(request.ids), time.perf_counter()
        while len(request.ids) == length:
            if request.outcome:
                raise SystemExit(f"the request ended ({request.outcome}); try fewer --repeats")
            engine.step()
        return time.perf_counter() - started

    turns = [[seconds(count) for count in counts] for _ in range(2 + 3 * args.repeats)][2:]
    rates = {n: [(n + 1) / turn[i] for turn in turns] for i, n in enumerate(counts)}
    work = f"{_name(args)}, {args.depth:,} deep"
    plain = record.figure(_PLAIN, work, rates.pop(0))
    for count, each in rates.items():
        case = record.case("tokens/s", record.figure("greta", work, each), plain)
        yield record.row(f"drafts/{_name(args)}/{count}", case)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["gain", "cost"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--speculate", default="auto")
    parser.add_argument("--only", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=128, help="the most of an answer")
    parser.add_argument("--depth", type=int, default=400, help="tokens before a step of `cost`")
    parser.add_argument("--repeats", type=int, default=5)
    record.add_option(parser)
    args = parser.parse_args(arguments)
    kept = record.resumed(parser, record.describe(args.device), args.add_to)
    rows = list({"gain": gain, "cost": cost}[args.measure](args))
    kept.add(rows)
    print(report.table(rows))


if __name__ == "__main__":
    main()
