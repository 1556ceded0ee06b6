"""`greta.lock`: a record of what decides a run's bits, to check later runs against."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from greta import config, hardware, identity
from greta.errors import Error, InvalidArgument, ModelError
from greta.intents.base import check_numerics
from greta.llm import listing, sources
from greta.llm.placement import Layers, Layout
from greta.text import read_users_file, replace_file, with_its_line

PATH = Path("greta.lock")
_VERSION = 1


class Run(NamedTuple):
    """What is to be locked or checked. With no model, a check takes the one in the file."""

    device: str | Sequence[str] = "auto"
    model: str | None = None
    revision: str | None = None
    numerics: str = "invariant"
    quantize: str | None = None
    cache_format: str | None = None
    split: str | Sequence[str] | None = None
    layers: Layers | None = None
    experts_device: str | None = None

    @property
    def layout(self) -> Layout:
        return Layout.named(self.device, self.split, self.layers, self.experts_device)

    @property
    def placing(self) -> dict[str, Any]:
        """Its options that say where the model is."""
        return {key: getattr(self, key) for key in ("device", *Layout._fields)}


def write(path: Path, run: Run) -> None:
    """Write the lock file. Its other keys are kept, and so is its model if the run names none."""
    _check(run)
    document = _read(path) if os.path.exists(path) else {}
    document = {"version": _VERSION} | document
    environment = document.setdefault("environment", {})
    layout = run.layout
    environment["hardware"] = _hardware(run, layout)
    environment.pop("placement", None)
    if not layout.is_whole:
        environment["placement"] = layout.options()
    if run.model is not None:
        environment["model"] = _model(run)
    environment["identity"] = identity.of_layout(layout, _numerics(environment, run))
    replace_file(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def differences(path: Path, run: Run) -> list[str]:
    """A line for each thing that is not as the file has it."""
    _check(run)
    if not os.path.exists(path):
        raise InvalidArgument(f"there is no {path.absolute()}; `greta lock` writes it")
    environment = _read(path).get("environment", {})
    machine, model = environment.get("hardware"), environment.get("model")
    if not isinstance(machine, dict):
        raise InvalidArgument(f"{path} has no object environment.hardware; `greta lock` writes it")
    if not isinstance(model, dict | None):
        raise InvalidArgument(f"environment.model of {path} must be an object; lock it again")
    if not isinstance(facts := environment.get("identity"), dict | None):
        raise InvalidArgument(f"environment.identity of {path} must be an object; lock it again")
    run = _placed(environment, run, path)
    numerics, layout = _numerics(environment, run), run.layout
    found, decisive = _hardware(run, layout), identity.of_layout(layout, numerics)
    if numerics == "portable":
        found = {key: value for key, value in found.items() if key in decisive}
    lines = list(_compare("hardware", _lowered(machine), found))
    others = {key: decisive.get(key) for key in identity.OF_UNLIKE_DEVICES}
    if facts is not None:  # The first release wrote none.
        others = {key: value for key, value in decisive.items() if key not in found} | others
    lines += _compare("identity", _lowered(facts or {}), others)
    if model is not None:
        lines += _model_differences(_lowered(model), run, facts is None)
    return lines


def completed(run: Run) -> Run:
    """The run, with the locked model if it names none.

    The lock's options then fill in those that the run leaves at their defaults.
    """
    environment = _read(PATH).get("environment", {}) if os.path.exists(PATH) else {}
    locked, run = environment.get("model"), _placed(environment, run, PATH)
    if run.model is not None or not isinstance(locked, dict):
        return run
    recorded = _recorded(_lowered(locked), run)
    named = {key: x for key, x in run._asdict().items() if x != Run._field_defaults[key]}
    return recorded._replace(**named)


def enforce(run: Run) -> None:
    """What `--locked` does: raise unless this run is the one that `greta.lock` records."""
    if found := differences(PATH, run):
        listed = "".join(f"  {line}\n" for line in found)
        raise Error(
            f"this run differs from {PATH}:\n{listed}`greta lock` with these options accepts it"
        )


def _check(run: Run) -> None:
    config.settings()  # Raises on bad settings, which detection would ignore.
    check_numerics(run.numerics)
    if run.model is None and run != Run(**run.placing):
        raise InvalidArgument(
            "--revision, --numerics, --quantize and --cache-format describe a model; add --model"
        )


def _hardware(run: Run, layout: Layout) -> dict[str, Any]:
    """The hardware identity of the first device."""
    return hardware.identity(run.device if run.split is None else layout.split[0])


def _placed(environment: Mapping[str, Any], run: Run, path: Path) -> Run:
    """The run, with the locked placement if it names no device."""
    if (locked := environment.get("placement")) is None or run.placing != Run().placing:
        return run
    if not isinstance(locked, dict):
        raise InvalidArgument(f"environment.placement of {path} must be an object; lock it again")
    options: dict[str, Any] = {key: _lowered(locked).get(key) for key in Layout._fields}
    return run._replace(**options)


def _numerics(environment: Mapping[str, Any], run: Run) -> str:
    locked = environment.get("model")
    if run.model is None and isinstance(locked, dict):
        run = _recorded(_lowered(locked), run)
    return run.numerics


def _recorded(locked: Mapping[str, Any], run: Run) -> Run:
    """The run that the file describes, on this run's devices."""
    name = str(locked.get("name")).strip() or "."
    revision, numerics, quantize, cache_format = (
        _plain(locked.get(k)) for k in ("revision", "numerics", "quantize", "cache_format")
    )
    return run._replace(
        model=name,
        revision=revision,
        numerics=numerics or "invariant",
        quantize=quantize,
        cache_format=cache_format,
    )


def _model(run: Run) -> dict[str, Any]:
    source = sources.locate(run.model or "", run.revision)
    return {
        "name": run.model,
        "revision": source.revision,
        "numerics": run.numerics,
        "quantize": _plain(run.quantize),
        "cache_format": _plain(run.cache_format),
        "files": identity.digests(source.files),
    }


def _model_differences(locked: Mapping[str, Any], run: Run, early: bool) -> list[str]:
    """A different name alone is not a difference, as a model may be moved or copied.

    `early` marks a lock file from the first release, which listed fewer of a model's files.
    """
    if run.model is None:
        run = _recorded(locked, run)
    try:
        found = _model(run)
    except ModelError as error:
        return [f"model: {error}"]
    files = locked.get("files")
    before, now = _lowered(files if isinstance(files, dict) else {}), _lowered(found.pop("files"))
    now = {name: digest for name, digest in now.items() if not (early and name in listing.LATER)}
    lines = list(_compare("model.files", before, dict.fromkeys(before) | now))
    if not lines:
        del found["name"]
        if not (found["revision"] and locked.get("revision")):
            del found["revision"]  # A copy in a folder has none.
    return [*_compare("model", locked, found), *lines]


def _compare(section: str, locked: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    for key, now in found.items():
        before = locked.get(key)
        if isinstance(before, list) and isinstance(now, list):
            had, has = ({str(_plain(item)) for item in items} for items in (before, now))
            changes = {"lost": sorted(had - has), "gained": sorted(has - had)}
            if text := "; ".join(f"{how} {', '.join(v)}" for how, v in changes.items() if v):
                yield f"{section}.{key}: {text}"
        elif _plain(before) != _plain(now):
            yield f"{section}.{key}: locked {json.dumps(before)}, found {json.dumps(now)}"


def _plain(value: object) -> Any:
    """Normalise what an editor or a tool may change: case, spaces, and quotes around a number."""
    text = "" if value is None else " ".join(str(value).split())
    return text.lower().removesuffix(".0") or None


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()}


def _read(path: Path) -> dict[str, Any]:
    text = read_users_file(path)
    try:
        document = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({with_its_line(error, text)})"
        cause = "holds a merge conflict" if "\n=======" in text else cause
        raise InvalidArgument(
            f"{path} {cause}; repair it, or delete it and run `greta lock`"
        ) from None
    if not isinstance(document, dict) or not isinstance(document.get("environment", {}), dict):
        raise InvalidArgument(f"{path} and its key environment must each hold a JSON object")
    if _plain(version := document.get("version", _VERSION)) != str(_VERSION):
        raise InvalidArgument(
            f"{path} has version {version!r}, but this greta knows version {_VERSION}; "
            "update greta, or delete the file and run `greta lock`"
        )
    return document
