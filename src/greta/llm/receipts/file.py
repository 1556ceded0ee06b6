"""The receipt file. Later releases must read every version, so a version's meaning is fixed.

In version 1, all answers share their settings. In version 2, each has its own, and may have scores.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from greta.errors import InvalidArgument
from greta.llm.engine import Job
from greta.llm.placement import Layout
from greta.llm.receipts import settings
from greta.llm.receipts.contents import Answer, Receipt, Score, Setup, Step
from greta.llm.receipts.value import Value
from greta.text import read_users_file, replace_file, with_its_line

_FORMAT = "greta receipt"
_OF_THE_MODEL = frozenset({"numerics", "quantize", "cache_format", "context"})
_IN_AN_ANSWER = "\n      "


class Entry(NamedTuple):
    """An answer, serialised once and reused for every write in either version."""

    settings: Mapping[str, Any]
    scored: bool
    text: str  # its JSON members, apart from the settings

    @classmethod
    def of(cls, answer: Answer, settings: Mapping[str, Any]) -> "Entry":
        """The prompt and each score and step get a line of their own, which suits `diff`."""
        keys = [f'"prompt": {json.dumps(answer.job.prompt)}']
        rows = {"scores": map(_of_score, answer.scores), "steps": map(Step._asdict, answer.steps)}
        for key, items in rows.items():
            if lines := ",".join(f"{_IN_AN_ANSWER}  {json.dumps(item)}" for item in items):
                keys.append(f'"{key}": [{lines}{_IN_AN_ANSWER}]')
        return cls(settings, bool(answer.scores), ",".join(_IN_AN_ANSWER + key for key in keys))


def write(path: Path, setup: Setup, entries: Sequence[Entry]) -> None:
    """Write version 1 if it can express everything, so that earlier releases can read the file."""
    first = entries[0].settings
    shared = all(
        not entry.scored
        and entry.settings.keys() <= settings.OF_VERSION_1
        and settings.draw_alike(entry.settings, first)
        for entry in entries
    )
    head = {
        "format": _FORMAT,
        "version": 1 if shared else 2,
        "model": {"name": setup.model, "revision": setup.revision, "files": setup.files},
        "settings": {
            "numerics": setup.numerics,
            "quantize": setup.quantize,
            "context": setup.context,
            **(first if shared else {}),
            **({"cache_format": setup.cache_format} if setup.cache_format else {}),
        },
        "machine": setup.machine,
        **({"placement": setup.layout.options()} if setup.layout else {}),
    }

    def pieces() -> Iterator[str]:
        yield json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "answers": ['
        for index, entry in enumerate(entries):
            own = "" if shared else f'{_IN_AN_ANSWER}"settings": {json.dumps(entry.settings)},'
            yield f"{',' * bool(index)}\n    {{{own}{entry.text}\n    }}"
        yield "\n  ]\n}\n"

    replace_file(path, pieces())


def _of_score(score: Score) -> dict[str, Any]:
    """JSON has no number for an infinity."""
    logprob = score.logprob if math.isfinite(score.logprob) else str(score.logprob)
    others = {"alternatives": score.alternatives} if score.alternatives else {}
    return {"logprob": logprob, **others}


def read(path: Path) -> Receipt:
    root = _document(path)
    if (version := root["version"].whole()) not in (1, 2):
        raise InvalidArgument(
            f"{path} has version {version}, but this greta knows versions 1 and 2; update greta"
        )
    # Unknown keys are refused only in settings, where they might have changed the bits.
    if version == 1:
        root["settings"].refuse_others(_OF_THE_MODEL | settings.OF_VERSION_1)
        job = settings.read(root["settings"])
        return Receipt(_setup(root), [_of_version_1(a, job) for a in root["answers"].items()])
    root["settings"].refuse_others(_OF_THE_MODEL)
    return Receipt(_setup(root), [_of_version_2(answer) for answer in root["answers"].items()])


def _document(path: Path) -> Value:
    text = read_users_file(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = with_its_line(error, text) if text.strip() else "it is empty"
        raise InvalidArgument(f"{path} is not valid JSON ({cause}); copy it again") from None
    if not isinstance(document, dict) or str(document.get("format")).strip().lower() != _FORMAT:
        raise InvalidArgument(
            f'{path} is not a receipt, as it lacks "format": "{_FORMAT}"; '
            "`greta run --receipt FILE` writes one"
        )
    return Value(path, "", document)


def _setup(root: Value) -> Setup:
    model, shared = root["model"], root["settings"]
    quantize, cache_format = (shared[key].optional_text() for key in ("quantize", "cache_format"))
    return Setup(
        model=model["name"].text(),
        revision=model["revision"].optional_text(),
        files={name: value.digest() for name, value in model["files"].entries().items()},
        numerics=shared["numerics"].text().strip().lower(),
        quantize=quantize and quantize.strip().lower(),
        cache_format=cache_format and cache_format.strip().lower(),
        context=shared["context"].whole(),
        machine={name: value.optional_text() for name, value in root["machine"].entries().items()},
        layout=_layout(root["placement"]) if root["placement"].given else None,
    )


def _layout(placement: Value) -> Layout:
    return Layout(
        tuple(device.text() for device in placement["split"].items()),
        tuple(count.whole() for count in placement["layers"].items()),
        placement["experts_device"].optional_text(),
    )


def _of_version_1(answer: Value, job: Job) -> Answer:
    return _answer(answer, job, [], answer["steps"].items())


def _of_version_2(answer: Value) -> Answer:
    answer["settings"].refuse_others(settings.OF_VERSION_2)
    scores = answer["scores"].optional_items()
    steps = answer["steps"].optional_items() if scores else answer["steps"].items()
    job = settings.read(answer["settings"])
    if job.answer and steps:
        raise InvalidArgument(
            f"{answer.path} has both steps and a given answer in {answer.place}; copy it again"
        )
    return _answer(answer, job, scores, steps)


def _answer(answer: Value, job: Job, scores: list[Value], steps: list[Value]) -> Answer:
    prompt = [token.whole() for token in answer["prompt"].items()]
    return Answer(
        job._replace(prompt=prompt, limit=len(steps)),
        [_score(score) for score in scores],
        [Step(step["token"].whole(), step["logits"].digest()) for step in steps],
    )


def _score(score: Value) -> Score:
    others = score["alternatives"]
    return Score(score["logprob"].float32(), others.digest() if others.given else None)
