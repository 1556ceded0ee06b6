"""Checking and editing receipts."""

import json

from typer.testing import CliRunner

from greta.cli import application

IDENTICAL = (0, "identical\n")


def command(name, *arguments, device="cpu"):
    return CliRunner().invoke(application(), [name, *map(str, arguments), "--device", device])


def check(*arguments, device="cpu"):
    done = command("check", *arguments, device=device)
    assert isinstance(done.exception, SystemExit | None), done.exception
    return done.exit_code, done.stdout or done.stderr


def edit(path, place, value):
    """At a place such as "answers.0.prompt"."""
    node = document = json.loads(path.read_text())
    *keys, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in keys:
        node = node[key]
    node[last] = value
    path.write_text(json.dumps(document))
