"""What speculation gains with real weights, and what a step pays for checking drafts.

python -m benchmarks.speculation gain --model NAME --speculate auto
python -m benchmarks.speculation cost --model random:8b:q4_k_m --device vulkan
"""

import argparse
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import greta
from greta.diagnostics.random_model import is_random, random_checkpoint
from greta.llm.engine import Request, Sampling
from greta.llm.engine.speculation.guesses import Drafter, Guess, Quota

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


def gain(args: argparse.Namespace) -> dict[str, Any]:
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
    report = {}
    for kind in args.only:
        before, ratios, rates = (drafting.draft_tokens, drafting.draft_tokens_accepted), [], []
        for turn in range(args.repeats):
            tokens, seconds = 0, [0.0, 0.0]
            for prompt in PROMPTS[kind]:
                (want, off), (got, on) = (answer(llm, prompt, turn) for llm in (plain, drafting))
                if got != want:
                    raise AssertionError(f"drafts changed the answer to {prompt!r}")
                tokens, seconds = (
                    tokens + len(want.token_ids) - 1,
                    [seconds[0] + off, seconds[1] + on],
                )
            ratios.append(round(seconds[0] / seconds[1], 3))
            rates.append(tokens / seconds[0])
        report[kind] = {
            "ratio": statistics.median(ratios),
            "ratios": ratios,
            "tokens_per_second_off": round(statistics.median(rates), 1),
            "drafts": drafting.draft_tokens - before[0],
            "accepted": drafting.draft_tokens_accepted - before[1],
        }
    return report


class _Stubborn(Drafter):
    """It always guesses the same number of tokens."""

    sequences, priors, uses_device, count = 1, (1.0,), True, 0

    def guess(self, quotas: Mapping[Request, Quota]) -> dict[Request, list[Guess]]:
        return {request: [Guess(0, 0)] * self.count for request in quotas}

    def watch(self, running: Sequence[Request]) -> None:
        pass


def cost(args: argparse.Namespace) -> dict[str, Any]:
    """The time of a step with n drafts over one with none, alternating and without overlap."""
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
    return {
        "milliseconds_without": round(1000 * statistics.median(turn[0] for turn in turns), 3),
        "by_drafts": {
            count: round(statistics.median(turn[i] / turn[0] for turn in turns), 2)
            for i, count in enumerate(counts)
        },
    }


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
    args = parser.parse_args(arguments)
    measured = {"gain": gain, "cost": cost}[args.measure](args)
    print(json.dumps({**vars(args), **measured}, indent=2))


if __name__ == "__main__":
    main()
