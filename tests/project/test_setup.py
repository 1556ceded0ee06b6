"""`make` on a machine that lacks something, and an install that is out of date."""

import shutil
import subprocess
import sys

import pytest

import greta
from greta.drivers.cpu import native
from tests.support.paths import ROOT


def make(tmp_path, *arguments, **environment):
    command = [shutil.which("make"), "--silent", "-C", ROOT, f"VENV={tmp_path}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_missing_compiler_gets_the_line_that_installs_it(tmp_path):
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    done = make(tmp_path, "run", f"PYTHON={sys.executable}", PATH=str(tmp_path))
    assert done.returncode != 0
    assert done.stderr.splitlines()[0].endswith("sudo apt install g++")


def test_the_prompt_reaches_greta_as_it_was_written(tmp_path):
    (tmp_path / "installed").touch()
    (tmp_path / "bin").mkdir()
    (stand_in := tmp_path / "bin/greta").write_text('#!/bin/sh\nprintf %s "$3"')
    stand_in.chmod(0o755)
    prompt = """-is "$(shell echo 5)" `id` $HOME's?"""
    assert make(tmp_path, "run", f"PROMPT={prompt}").stdout == prompt


def test_an_editable_install_notices_that_its_libraries_are_stale(tmp_path):
    package = tmp_path / "greta"
    shutil.copytree(ROOT / "src/greta", package, ignore=shutil.ignore_patterns("lib", "*.py*"))
    digests = native.library_path("runtime").with_name("sources.txt")
    native.check_sources(package, digests)
    for name in ("kernels/cpu/simd.h", "drivers/cpu/new.cpp"):
        with open(package / name, "a") as file:
            file.write("\n")
        with pytest.raises(greta.DeviceUnavailable, match=f"{name} has changed .*pip install"):
            native.check_sources(package, digests)
