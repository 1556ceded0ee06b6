"""Seconds from the start of `greta run` to its first token, on the CPU and with warm caches.

python -m benchmarks.first_token [MODEL...]
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # It was run as a file.
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import record
from greta.llm import DEFAULT_MODEL

RUNS = 5


def seconds(model: str) -> float:
    command = [sys.executable, "-m", "greta.cli", "run", "Why is the sky blue?", "--model", model]
    command += ["--device", "cpu", "--max-tokens", "1"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        if not process.stdout.read(1):
            sys.exit(process.stderr.read().decode())
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL], metavar="MODEL")
    record.add_option(parser)
    args = parser.parse_args(arguments)
    kept = record.resumed(parser, record.describe("cpu"), args.add_to)
    for model in args.models:
        seconds(model)  # warms the caches
        times, name = [seconds(model) for _ in range(RUNS)], Path(model).name
        print(f"{model}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
        case = record.case("s", record.figure("greta run", f"{name}, first token", times))
        kept.add([record.row(f"first-token/{name}", case)])


if __name__ == "__main__":
    main()
