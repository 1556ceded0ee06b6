"""Seconds from the start of `greta run` to its first token, on the CPU and with warm caches.

python benchmarks/first_token.py [MODEL...]
"""

import statistics
import subprocess
import sys
import time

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


if __name__ == "__main__":
    for model in sys.argv[1:] or [DEFAULT_MODEL]:
        seconds(model)  # warms the caches
        times = [seconds(model) for _ in range(RUNS)]
        print(f"{model}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
