"""Time greta beside its peers. Results go out as JSON, and as a table on standard error."""

import argparse
import shutil
import signal
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import greta
from benchmarks import record, report, results, schedule
from benchmarks.rows import SUITES, Row
from benchmarks.sides.base import BANDWIDTH, OURS, VLLM, Setup
from benchmarks.works import Generation, Trial
from greta.hardware.cpu import usable_cores

_MEMORY_FOLDER = Path("/dev/shm")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", default="auto")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--out", type=Path, help="a new JSON file; by default, standard output")
    record.add_option(files)
    add("--only", nargs="+", default=["*"], metavar="ROW", help="such as gemm, or '*/8b-bf16'")
    add("--skip", nargs="+", default=[], metavar="ROW")
    add("--list", action="store_true", help="name the rows, and time nothing")
    add("--no-peers", action="store_true", help="time only greta and the bandwidth")
    add("--llama-bench", metavar="PATH", help="by default, the package llama-cpp-python is used")
    add("--repeats", type=_count, default=5)
    add("--processes", type=_count, default=2 * usable_cores(), help="how many prepare at once")
    add("--patience", type=_count, default=900, help="seconds that a process may prepare, or time")
    add("--scratch", type=Path, help="a folder with room for the model files")
    add("--suite", choices=SUITES, help="the rows of another back end")
    add("--tiny", action="store_true", help="shrink all the work, to test the benchmark itself")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _matches(row: Row, patterns: list[str]) -> bool:
    return any(fnmatchcase(f"{row.name}/", f"{pattern.rstrip('/')}/*") for pattern in patterns)


def _scratch(trials: list[Trial]) -> Path | None:
    """/dev/shm if all the model files fit in it with 2% to spare, and otherwise None.

    A bf16 model counts twice, because llama.cpp gets a second file in F16.
    """
    works = (work for side, work in trials if side != VLLM and isinstance(work, Generation))
    models = {work.model.stored for work in works}
    needed = 1.02 * sum(model.nbytes * (1 + (model.format == "bf16")) for model in models)
    roomy = _MEMORY_FOLDER.is_dir() and shutil.disk_usage(_MEMORY_FOLDER).free >= needed
    return _MEMORY_FOLDER if roomy else None


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    try:
        device = record.describe_apart(options.device)
    except greta.Error as error:
        parser.error(str(error))
    suite = SUITES[options.suite or device["kind"]]
    for pattern in options.only + options.skip:
        if not any(_matches(row, [pattern]) for row in suite):
            parser.error(f"no row matches {pattern}; --list names them")
    if options.llama_bench and not shutil.which(options.llama_bench):
        parser.error(f"--llama-bench: {options.llama_bench} is not a program")
    for folder in options.scratch, options.out and options.out.parent:
        if folder and not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    rows = [
        row.on(device["name"])
        for row in suite
        if _matches(row, options.only) and not _matches(row, options.skip)
    ]
    if options.list:
        print(*(row.name for row in rows), sep="\n")
        return 0
    if options.add_to:
        kept = record.resumed(parser, device, options.add_to, options.tiny)
    else:
        kept = record.Record(device, options.out, options.tiny)
    rows = [row.tiny() if options.tiny else row for row in rows if not kept.has(row.name)]
    return _run(rows, device, kept, options)


def _run(
    rows: list[Row], device: record.Json, kept: record.Record, options: argparse.Namespace
) -> int:
    trials = [trial for row in rows for trial in row.trials]
    if options.no_peers:
        trials = [trial for trial in trials if trial.side in (*OURS, BANDWIDTH)]
    outcomes = {}
    kept.versions["PyTorch"] = torch.__version__

    def save() -> None:
        kept.add(results.summary(row, outcomes) for row in rows)

    save()
    folder = options.scratch or _scratch(trials)
    with tempfile.TemporaryDirectory(prefix="greta-", dir=folder) as scratch:
        setup = Setup(
            device["id"], Path(scratch), options.repeats, options.llama_bench, options.tiny
        )
        try:
            waves = schedule.waves(trials, setup, device["memory_bytes"], options.processes)
            with schedule.steady_clocks(setup):
                for outcome in (o for w in waves for o in schedule.run(w, setup, options.patience)):
                    outcomes[outcome.trial] = outcome
                    kept.versions |= outcome.versions or {}
                    save()
        finally:
            print(report.table(kept.rows.values(), targets=True), file=sys.stderr)
            if not kept.path:
                print(kept)
    failed = [outcome for outcome in outcomes.values() if outcome.error]
    for (side, work), _, error, _ in failed:
        print(f"failed: {side}: {work.name}: {error.splitlines()[0]}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to end the workers, and tidy up
    sys.exit(main())
