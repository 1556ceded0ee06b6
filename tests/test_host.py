"""The host's limits, and telemetry."""

import os

import pytest

import greta
from greta.hardware import cpu, selection


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": str(i % 4)
                for i in range(8)
            },
            4,
        ),
    ],
)
def test_the_pool_is_sized_from_affinity_and_cgroups(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu.usable_cores(tmp_path) == cores


def test_the_environment_overrides_the_cpus_build_and_threads(monkeypatch):
    monkeypatch.setenv("GRETA_CPU_ISA", "Portable")
    monkeypatch.setenv("GRETA_CPU_THREADS", "3")
    info = greta.Device(selection.open_driver("cpu", 0))._info
    assert (info.target, info.threads) == ("portable", 3)
    monkeypatch.setenv("GRETA_CPU_THREADS", "many")
    with pytest.raises(greta.InvalidArgument, match="GRETA_CPU_THREADS is 'many'"):
        selection.open_driver("cpu", 0)
