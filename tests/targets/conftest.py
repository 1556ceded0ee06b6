from concurrent.futures import Future

import pytest

from greta.compilers import triton
from greta.compilers.triton import worker
from tests.support import devices
from tests.support.native import empty_libraries


def pytest_collection_modifyitems(items):
    """RADV's few tests take minutes each. At the end of a run they would leave a core idle."""
    items.sort(key=lambda item: item.path.name != "test_radv.py")


@pytest.fixture(params=devices.VENDORS)
def gpu(request):
    """Emulated or real, as GRETA_TEST_EMULATOR says."""
    with devices.open_device(request.param) as dev:
        yield dev


@pytest.fixture
def hip():
    """The stand-in for HIP's library."""
    return devices.HIP or devices.needs("GRETA_TEST_EMULATOR=1")


@pytest.fixture
def libraries(tmp_path):
    return empty_libraries(tmp_path)


@pytest.fixture
def compiled(monkeypatch):
    """Each Triton kernel's name and stages, compiled in this process."""
    found = []

    def start(job):
        kernel, binary = worker.build(job), Future()
        found.append((job.function, kernel.asm))
        binary.set_result(triton._unpack(worker.entry(kernel, job)))
        return binary

    monkeypatch.setattr(triton, "start", start)
    return found
