"""The op table on every instruction set of the CPU kernels, be it real or emulated."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from greta.drivers.cpu import instruction_sets, kernels_path, library_path
from greta.kernels.cpu import header
from tests.support.devices import needs
from tests.support.native import assert_passes, build, run
from tests.support.paths import ROOT

TESTS = [
    "tests/kernels/test_op_table.py::test_op",
    "tests/ops/test_formats.py::test_a_rows_bits_do_not_depend_on_the_others",
    "tests/kernels/test_portable.py::test_every_device_gives_the_digest",
    "tests/kernels/test_portable_experts.py::test_every_device_gives_the_digest",
]


@pytest.mark.parametrize("name", instruction_sets())
def test_this_processors_own(libraries, name):
    for library in (library_path("runtime"), kernels_path(name)):
        shutil.copy(library, libraries)
    assert_passes([sys.executable], libraries, name, TESTS, PYTHONPATH=os.pathsep.join(sys.path))


@pytest.mark.parametrize("compiler", ["g++-11", "clang++"])  # Ubuntu 22.04's, and a Mac's
def test_as_other_compilers_build_them(libraries, compiler):
    if not shutil.which(compiler):
        needs(compiler)
    build(libraries, compiler, "all")
    for name in instruction_sets():
        assert_passes(
            [sys.executable], libraries, name, TESTS, PYTHONPATH=os.pathsep.join(sys.path)
        )


@pytest.mark.timeout(1800)
def test_neon_under_qemu(libraries):
    prefix, compiler = os.environ.get("GRETA_TEST_ARM64"), "aarch64-linux-gnu-g++"
    if not (prefix and shutil.which("qemu-aarch64") and shutil.which(compiler)):
        needs(f"qemu-aarch64, {compiler}, and GRETA_TEST_ARM64 as in .ci/run")
    arm = dict(SYSTEM_NAME="Linux", SYSTEM_PROCESSOR="aarch64")
    build(libraries, compiler, "greta_runtime", "greta_kernels_neon", **arm)
    python = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", Path(prefix, "bin/python")]
    assert_passes(python, libraries, "neon", TESTS, PYTHONPATH=f"{prefix}/packages")


def test_avx512_with_each_intrinsic_as_two_of_avx2(libraries, tmp_path):
    if "avx2" not in instruction_sets():
        needs("AVX2")
    shutil.copy(library_path("runtime"), libraries)
    sources = sorted((ROOT / "src/greta/kernels/cpu").glob("*.cpp"))
    (unit := tmp_path / "all.cpp").write_text("".join(f'#include "{s}"\n' for s in sources))
    flags = "-std=c++17 -shared -fPIC -O1 -w -Wno-psabi -ffp-contract=off -mavx2 -mfma -mf16c"
    flags += " -DGRETA_AVX2 -DGRETA_AVX512 -I tests/targets/avx512"
    header.write(str(tmp_path / "generated.h"))
    run("c++", *flags.split(), "-I", tmp_path, unit, "-o", libraries / "libgreta_kernels_avx512.so")
    for name in ("avx512", "avx512_bf16"):
        assert_passes(
            [sys.executable], libraries, name, TESTS, PYTHONPATH=os.pathsep.join(sys.path)
        )
