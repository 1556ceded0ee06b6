"""Devices for the tests.

GRETA_TEST_DEVICES narrows them to a comma-separated list. GRETA_TEST_VALIDATION=1 turns Khronos'
validation layer on, and any message of its fails the test that caused it. GRETA_TEST_PASSED
names a file to which a run adds the tests that pass, and whose tests a later run leaves out.
"""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import greta
from tests.support.devices import NAMES, NEEDS, shared_device
from tests.support.machines import Machine

VALIDATION_LOG = Path(tempfile.mkdtemp(prefix="greta-validation-"), "log")
if os.environ.get("GRETA_TEST_VALIDATION"):
    os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
    os.environ["VK_KHRONOS_VALIDATION_VALIDATE_SYNC"] = "true"
    os.environ["VK_KHRONOS_VALIDATION_REPORT_FLAGS"] = "error,warn"
    os.environ["VK_KHRONOS_VALIDATION_LOG_FILENAME"] = str(VALIDATION_LOG)

# A shell starts its background jobs deaf to Ctrl-C, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# These may pass either way, but take another course where there is a Vulkan driver.
ALWAYS = ("tests/cli/", "tests/drivers/", "tests/hardware/", "tests/runtime/test_process.py")


def pytest_itemcollected(item):
    if item.get_closest_marker("slow_on_vulkan") and "vulkan" in item.callspec.id:
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    if (path := os.environ.get("GRETA_TEST_PASSED")) and os.path.exists(path):
        passed = {
            id for id in Path(path).read_text("utf-8").splitlines() if not id.startswith(ALWAYS)
        }
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter):
    if path := os.environ.get("GRETA_TEST_PASSED"):
        with open(path, "a", encoding="utf-8") as file:
            file.writelines(f"{r.nodeid}\n" for r in terminalreporter.stats.get("passed", []))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(session):
    """Close with one line that says what to install for the tests that were skipped."""
    yield
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = terminal.stats.get("skipped", []) if terminal else []
    wanted = [what for report in skipped if (what := report.longrepr[2].partition(NEEDS)[2])]
    if wanted:
        terminal.line(f"To run {len(wanted):,} more, install: {'; '.join(sorted(set(wanted)))}.")


@pytest.fixture(autouse=True)
def _no_validation_messages():
    def size():
        return VALIDATION_LOG.stat().st_size if VALIDATION_LOG.exists() else 0

    before = size()
    yield
    assert size() <= before, VALIDATION_LOG.read_bytes()[before:].decode(errors="replace")[:3000]


@pytest.fixture(params=NAMES)
def dev(request):
    """Every back end, in each form that takes other code."""
    return shared_device(request.param)


@pytest.fixture(params=[name for name in NAMES if not name.startswith("cpu-")])
def runtime(request):
    """Every driver, in each form that takes other code."""
    return shared_device(request.param)


@pytest.fixture(params=[name for name in NAMES if "-" not in name])
def backend(request):
    """The name of each back end, for tests that open a device of their own."""
    shared_device(request.param)
    return request.param


@pytest.fixture
def cpu():
    return shared_device("cpu")


@pytest.fixture
def no_replay(monkeypatch):
    """For tests that change a kernel's tile, which a repeated call would not notice."""
    monkeypatch.setattr("greta.ops.replay.describe", lambda *_: None)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A made-up machine in place of this one, for detection to look at."""
    (folder := tmp_path / "machine").mkdir()
    yield Machine(folder, monkeypatch)
    greta.hardware.clear_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama. Tests that change it use `tiny_copy`."""
    from tests.support import models  # PyTorch is slow to import.

    folder = tmp_path_factory.mktemp("tiny")
    models.save_random(folder)
    return folder


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")
