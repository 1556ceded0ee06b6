"""The JSON file of one device's results, which every benchmark command can add rows to."""

import argparse
import json
import multiprocessing
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, TypeAlias

import greta
from greta import identity
from greta.hardware.cpu import usable_cores

Json: TypeAlias = dict[str, Any]


def describe(name: str) -> Json:
    """The facts of a device, which this opens."""
    device = greta.device(name)
    found = greta.hardware.identity(device.id)
    return {
        "id": device.id,
        "kind": device.kind,
        "name": device.name,
        "kernels": found["cpu_kernels"] or found["gpu_architecture"],
        "driver": found["driver_version"],
        "memory_bytes": device._info.memory_bytes,
        "host_cores": usable_cores(),
    }


def describe_apart(name: str) -> Json:
    """The same facts from a child process, for a command whose own children will use the device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(describe, name).result()


def figure(side: str, work: str, values: Sequence[float]) -> Json:
    """What one side measured, from the value of each run."""
    spread = {"median": median(values), "lowest": min(values), "highest": max(values)}
    return {"side": side, "work": work, "runs": len(values), **spread}


def case(unit: str, ours: Json, *peers: Json) -> Json:
    """The ratio is over the fastest peer that ran."""
    best = max((peer["median"] for peer in peers if "median" in peer), default=None)
    ratio = ours["median"] / best if best and "median" in ours else None
    return {"unit": unit, "ratio": ratio, "ours": ours, "peers": list(peers)}


def row(name: str, *cases: Json, target: float | None = None) -> Json:
    """Its "met" is None unless it has a target and every side ran."""
    ratios = [each["ratio"] for each in cases]
    ratio = None if None in ratios else geometric_mean(ratios)
    met = ratio >= target if target and _all_ran(cases) else None
    return {"name": name, "ratio": ratio, "target": target, "met": met, "cases": list(cases)}


def _all_ran(cases: Iterable[Json]) -> bool:
    return all("median" in side for each in cases for side in (each["ours"], *each["peers"]))


class Record:
    """Rows of one kind of device and one revision of greta's source."""

    def __init__(self, device: Json, path: Path | None = None, tiny: bool = False) -> None:
        self.path, self.rows = path, {}
        self.versions = _versions()
        source = identity.of_software()["greta_code"]
        self._head = {"device": device, "source": source, "tiny": tiny}

    def resume(self) -> None:
        """Keep the rows that the file has. Raises ValueError if they do not belong with ours."""
        if not (self.path and self.path.exists()):
            return
        earlier = json.loads(self.path.read_text("utf-8"))
        try:
            theirs, rows = _subject(earlier), {each["name"]: each for each in earlier["rows"]}
        except (KeyError, TypeError):
            raise ValueError("it does not say what its rows were measured on") from None
        for fact, ours in _subject(self._head).items():
            if theirs[fact] != ours:
                raise ValueError(f"its {fact} is {theirs[fact]}, but this run's is {ours}")
        self.rows, self.versions = rows, earlier.get("versions", {}) | self.versions

    def has(self, name: str) -> bool:
        """Whether every side of that row has its figure."""
        return name in self.rows and _all_ran(self.rows[name]["cases"])

    def add(self, rows: Iterable[Json]) -> None:
        """Replace or append rows, and write the file atomically."""
        self.rows |= {each["name"]: each for each in rows}
        if self.path:
            partial = self.path.with_name(f"{self.path.name}.partial")
            partial.write_text(f"{self}\n", "utf-8")
            partial.replace(self.path)

    def __str__(self) -> str:
        whole = self._head | {"versions": self.versions, "rows": list(self.rows.values())}
        return json.dumps(whole, indent=1)


def add_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--add-to", type=Path, metavar="FILE", help="a JSON file of results, whose rows are kept"
    )


def resumed(
    parser: argparse.ArgumentParser, device: Json, path: Path | None, tiny: bool = False
) -> Record:
    """The record of `--add-to`. A file that cannot take the rows ends the command at once."""
    record = Record(device, path, tiny)
    try:
        record.resume()
        record.add([])
    except (OSError, ValueError) as error:
        parser.error(f"cannot add to {path}: {error}")
    return record


def _subject(head: Json) -> Json:
    device = {fact: head["device"][fact] for fact in ("kind", "name", "kernels")}
    return device | {"source": head["source"], "work": "tiny" if head["tiny"] else "full-sized"}


def _versions() -> dict[str, str]:
    versions = {}
    for name in ("greta-core", "triton", "nvidia-cublas"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
