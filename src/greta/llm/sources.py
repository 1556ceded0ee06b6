"""Resolves a model's name or path to local files, downloading them if necessary."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from greta.errors import InvalidArgument, ModelError
from greta.llm import hub, listing
from greta.llm.files import read_json


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    revision: str | None  # the commit, of a model from the hub
    files: tuple[Path, ...]  # all that determine its results, in a fixed order

    @property
    def is_gguf(self) -> bool:
        return self.files[0].name != "config.json"


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    check: Callable[[Path], object] = lambda folder: None,
) -> Source:
    """A file, a folder or a name on the hub; the last two may end in `:QUANT`.

    A model is downloaded once, and then needs no network. `check` sees the folder of a
    config.json before any weights are fetched for it, and may raise.
    """
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"a model is a file, a folder or a name on the hub, not {model!r}")
    place, quant = _split(name)
    if os.path.exists(place):
        if revision is not None:
            raise InvalidArgument(f"{name} is not from the hub, so it has no revision {revision!r}")
        return Source(name, None, _local(Path(place), quant))
    if (repo := hub.repository(place)) is None:
        hint = "; a file on the hub is named owner/name:FILE" if "://" in name else ""
        raise ModelError(f"cannot get {name}: there is no such folder or file{hint}")
    snapshot, files = _from_hub(repo, revision, quant, check)
    return Source(name, snapshot.name, files)


def _split(name: str) -> tuple[str, str | None]:
    path = os.path.expanduser(name)
    place, colon, quant = path.rpartition(":")
    if not colon or os.path.exists(path) or quant.startswith("/"):
        return path, None
    return place, quant or None


def _local(path: Path, quant: str | None) -> tuple[Path, ...]:
    if path.is_dir():
        return _in_folder(hub.snapshot(path, None) or path, quant)
    if quant is not None:
        raise InvalidArgument(f"{path} is one file, so there is no {quant} to choose")
    if path.name not in listing.DESCRIPTION and path.suffix != ".safetensors":
        return _present([path.with_name(part) for part in listing.parts(path.name)])
    files = _in_folder(path.parent, None)
    if path not in files:
        raise ModelError(f"{path} is not part of the model in its folder; give it a folder alone")
    return files


def _in_folder(folder: Path, quant: str | None) -> tuple[Path, ...]:
    try:
        inside = [*folder.iterdir(), *folder.glob("*/*")]
    except OSError as error:
        raise ModelError(f"cannot read the folder {folder}: {error.strerror}") from None
    listed = [path.relative_to(folder).as_posix() for path in inside]
    names = listing.choose(str(folder), listed, quant)
    return _present([folder / name for name in _as_indexed(folder, names)])


def _as_indexed(folder: Path, names: list[str]) -> list[str]:
    """The index names the shards. Beside a model of one file it is not read, and may be stale."""
    if listing.INDEX not in names or "model.safetensors" in names:
        return names
    given = read_json(folder / listing.INDEX).get("weight_map")
    if not (isinstance(given, dict) and given):
        return names
    shards = {Path(str(shard)).name for shard in given.values()}
    return [name for name in names if name in listing.DESCRIPTION] + sorted(shards)


def _present(paths: list[Path]) -> tuple[Path, ...]:
    for path in paths:
        if os.path.islink(path) and not os.path.exists(path):
            raise ModelError(f"{path} links to a file that is gone; copy models with `cp -rL`")
        if not os.path.isfile(path):
            raise ModelError(f"{path} is missing; download it into the same folder as the rest")
    return tuple(paths)


def _from_hub(
    repo: str, revision: str | None, quant: str | None, check: Callable[[Path], object]
) -> tuple[Path, tuple[Path, ...]]:
    """The snapshot and the files in it."""
    earlier = next(_downloaded(repo, revision, quant), None)
    if earlier and _is_final(earlier[1], quant):
        return earlier
    try:
        revision = earlier[0].name if earlier else revision
        listed = hub.list_files(repo, revision)
        names = listing.choose(repo, listed, quant)
    except ModelError:
        if earlier is None:
            raise
        return earlier
    if description := [name for name in names if name in listing.DESCRIPTION]:
        pooling = [name for name in (listing.MODULES, listing.POOLING) if name in listed]
        check(folder := hub.download(repo, revision, description + pooling))
        names = _as_indexed(folder, names)
    snapshot = hub.download(repo, revision, names)
    if description:
        return snapshot, _in_folder(snapshot, None)
    return snapshot, _present([snapshot / name for name in names])


def _downloaded(
    repo: str, revision: str | None, quant: str | None
) -> Iterator[tuple[Path, tuple[Path, ...]]]:
    for snapshot in hub.cached(repo, revision):
        with suppress(ModelError):
            yield snapshot, _in_folder(snapshot, quant)


def _is_final(files: tuple[Path, ...], quant: str | None) -> bool:
    """Whether a cached snapshot can be used without asking the hub. Another program may have
    fetched weights without their tokenizer or pooling, or another quantisation."""
    names = [file.name for file in files]
    if "config.json" in names:
        folder = files[0].parent
        is_encoder = read_json(folder / "config.json").get("model_type") == "bert"
        is_whole = not is_encoder or (folder / listing.POOLING).exists()
        return is_whole and {"tokenizer.json", "tokenizer_config.json"} <= {*names}
    return quant is not None or listing.USUAL_QUANT in names[0].upper()
