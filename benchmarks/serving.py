"""Tokens a second through `greta serve`, for one request and for many, beside the bare engine's.

    python -m benchmarks.serving --model random:8b --device cuda

Prompts are random token ids, new for each request, so the prefix cache never helps. A rate counts
generated tokens over the whole time, from the first byte sent to the last received, prefill
included. Requests stream, each on its own connection. The result is JSON on standard output.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

if not __package__:  # It was run as a file.
    sys.path[0] = str(Path(__file__).parents[1])

import greta
from benchmarks import record
from greta.serve.wire import Spec

Run: TypeAlias = Callable[[list[list[int]]], int]  # answers prompts, and counts the tokens
Rates: TypeAlias = dict[str, list[float]]  # of each run, for "one" request and for "many"


def rates(
    run: Run, requests: int, args: argparse.Namespace, vocabulary: int, random: np.random.Generator
) -> list[float]:
    """The rate of each repeat, after one run that warms up."""
    found = []
    for _ in range(1 + args.repeats):
        prompts = random.integers(vocabulary, size=(requests, args.prompt)).tolist()
        start = time.perf_counter()
        tokens = run(prompts)
        found.append(tokens / (time.perf_counter() - start))
        assert tokens == requests * args.generate, tokens
    return found[1:]


async def ask(port: int, prompt: list[int], tokens: int) -> int:
    """HTTP/1.0, whose answers are not chunked, so that the client costs next to nothing."""
    options = dict(max_tokens=tokens, temperature=0, ignore_eos=True, stream=True)
    body = json.dumps(dict(options, prompt=prompt, stream_options={"include_usage": True})).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    answer = await reader.read()
    writer.close()
    counted = re.search(rb'"completion_tokens":(\d+)', answer)
    assert counted, answer[-500:]
    return int(counted[1])


def through_http(args: argparse.Namespace, measure: Callable[[Run], Rates]) -> Rates:
    command = [sys.executable, "-m", "greta.cli", "serve", "--port", "0", "--speculate", "off"]
    for name in ("model", "device", "context", "max_batch", "prefill_chunk", "cache_tokens"):
        if value := getattr(args, name):
            command += [f"--{name.replace('_', '-')}", str(value)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if found := re.match(r"Listening on .*:(\d+)", line):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(
                target=sys.stderr.writelines, args=[server.stderr], daemon=True
            ).start()

            async def together(prompts: list[list[int]]) -> int:
                asked = (ask(int(found[1]), prompt, args.generate) for prompt in prompts)
                return sum(await asyncio.gather(*asked))

            return measure(lambda prompts: asyncio.run(together(prompts)))
        finally:
            server.terminate()


def _medians(measured: Rates) -> dict[str, float]:
    return {load: round(statistics.median(each), 1) for load, each in measured.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="random:8b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--generate", type=int, default=256)
    parser.add_argument("--clients", type=int, default=64, dest="max_batch")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--prefill-chunk", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    record.add_option(parser)
    args = parser.parse_args(arguments)
    kept = record.resumed(parser, record.describe_apart(args.device), args.add_to)
    args.cache_tokens = max(args.context, args.max_batch * (args.prompt + args.generate + 32))
    checkpoint, _ = Spec(args.model, args.device, {}).open()
    random = np.random.default_rng(0)
    counts, vocabulary = {"one": 1, "many": args.max_batch}, checkpoint.config.vocabulary

    def measure(run: Run) -> Rates:
        measured = {load: rates(run, n, args, vocabulary, random) for load, n in counts.items()}
        print(_medians(measured), file=sys.stderr)
        return measured

    served = through_http(args, measure)
    sizes = {n: getattr(args, n) for n in ("context", "max_batch", "prefill_chunk", "cache_tokens")}
    with greta.LLM(checkpoint, args.device, speculate="off", **sizes) as llm:
        options = dict(max_tokens=args.generate, ignore_eos=True)
        bare = measure(
            lambda prompts: sum(len(c.token_ids) for c in llm.generate(prompts, **options))
        )
    name = Path(args.model).name
    for load, count in counts.items():
        work = f"{name}, {count} prompts of {args.prompt}, {args.generate} tokens each"
        sides = ("greta, through HTTP", served[load]), ("greta.LLM", bare[load])
        case = record.case("tokens/s", *(record.figure(side, work, each) for side, each in sides))
        kept.add([record.row(f"serving/{name}/{count}", case)])
    http, engine = _medians(served), _medians(bare)
    report = {
        "model": llm.name,
        "device": llm.device.id,
        "device_name": llm.device.name,
        "prompt": args.prompt,
        "generate": args.generate,
        "clients": args.max_batch,
        "http": http,
        "engine": engine,
        "many_over_one": round(http["many"] / http["one"], 2),
        "http_over_engine": round(http["one"] / engine["one"], 3),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
