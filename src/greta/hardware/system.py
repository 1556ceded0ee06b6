"""The operating system's files and tools. All of detection reaches them through this module."""

import glob as globbing
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from greta.hardware import probes

ROOT = ""  # precedes every path, so that tests can lay out another machine


class Output(NamedTuple):
    status: int
    text: str
    complaints: str  # standard error


def name() -> str:
    return {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)


def read(path: str) -> str:
    """Empty if the file is absent or forbidden."""
    try:
        with open(ROOT + path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except (OSError, ValueError):
        return ""


def exists(path: str) -> bool:
    return os.path.exists(ROOT + path)


def glob(folder: str, pattern: str) -> list[str]:
    """The paths that match under a folder, with card2 before card10."""
    found = globbing.glob(f"{globbing.escape(ROOT + folder)}/{pattern}")
    paths = (path.removeprefix(ROOT) for path in found)
    return sorted(paths, key=lambda path: re.sub("[0-9]+", lambda n: n[0].zfill(20), path))


def refusal(device_file: str) -> str | None:
    """Why this process cannot open a GPU's device file, if it cannot."""
    try:
        group_id = os.stat(ROOT + device_file).st_gid
    except OSError:
        return f"there is no {device_file}; give a container `--device {device_file}`"
    if os.access(ROOT + device_file, os.R_OK | os.W_OK):
        return None
    import grp  # Windows has neither this nor device files.

    try:
        group = grp.getgrgid(group_id).gr_name
        cure = f"run `sudo usermod -aG {group} $USER` and log in again"
    except KeyError:
        group, cure = str(group_id), f"give the container `--group-add {group_id}`"
    return f"it is present but not accessible: {device_file} belongs to the group {group}; {cure}"


def run(tool: str, arguments: Sequence[str], folders: Sequence[str] = ()) -> Output | None:
    """A tool from PATH, else from one of `folders`. None if there is no such tool.

    Call it in a Probe: a process that is stuck in a driver survives the kill, and this call then
    hangs too.
    """
    elsewhere = os.pathsep.join(ROOT + folder for folder in folders)
    if not (program := shutil.which(tool) or shutil.which(tool, path=elsewhere)):
        return None
    with subprocess.Popen(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"LC_ALL": "C"},
        start_new_session=True,
    ) as process:
        try:
            streams = process.communicate(timeout=probes.SECONDS - 0.1)
        except subprocess.TimeoutExpired:
            with suppress(AttributeError, OSError):  # The tool may be a script with children.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            raise TimeoutError from None
    return Output(process.returncode, *(data.decode("utf-8-sig", "replace") for data in streams))


def text_of(tool: str, arguments: Sequence[str], folders: Sequence[str] = ()) -> str:
    """Whatever the tool printed. Several give a failing status along with good answers."""
    output = run(tool, arguments, folders)
    return output.text if output else ""
