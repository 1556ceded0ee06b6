"""A kernel's arguments are declared once, and no other layout reaches it."""

from dataclasses import dataclass, make_dataclass, replace

import numpy as np
import pytest

import greta
from greta.compilers import reflection, slang
from greta.drivers.vulkan import spill
from greta.dtypes import CODES
from greta.kernels import fields, structs
from greta.kernels.cpu import header
from greta.kernels.cpu.launch import launch as launch_cpu
from greta.kernels.slang import generated
from greta.kernels.slang import structs as slang_structs
from greta.kernels.slang.launch import launch as launch_slang
from greta.ops.planner import _Encoder
from tests.support.devices import NAMES, needs, open_device, shared_device

STRUCTS = {
    f"{module.__name__.split('.')[-2]}.{name}": x
    for module in (structs, slang_structs)
    for name, x in vars(module).items()
    if getattr(x, "__module__", None) == module.__name__
}


@pytest.fixture
def vulkan():
    if "vulkan" not in NAMES:
        pytest.skip("GRETA_TEST_DEVICES leaves vulkan out")
    return shared_device("vulkan")


def norm(dev, struct=structs.Norm, **changes):
    x = dev.tensor([[3.0, 4.0]])
    given = dict(x=x, out=dev.empty((1, 2)), weight=None, bias=None, dim=2, centre=False, eps=0)
    return struct(**given | changes)


def test_a_missing_an_unknown_or_a_mistyped_field_is_refused(cpu):
    with pytest.raises(TypeError, match=r"missing .* 'words'"):
        structs.Checksum(x=None, out=None)
    with pytest.raises(TypeError, match=r"unexpected .* 'epsilon'"):
        norm(cpu, epsilon=1e-5)
    with pytest.raises(TypeError, match=r"Norm.dim is uint32_t"):
        norm(cpu, dim=2.0).packed()
    with pytest.raises(TypeError, match=r"Norm.weight is const float\*: a tensor of float16"):
        norm(cpu, weight=cpu.empty(2, "float16")).packed()
    with pytest.raises(TypeError, match=r"Elementwise.shape .* 4 items, not 3"):
        structs.Elementwise(shape=(1, 2, 3), out=cpu.empty(1), operands=()).packed()


def test_a_cpu_kernel_refuses_another_struct_than_its_own(cpu):
    with pytest.raises(greta.DeviceUnavailable, match="no kernel mix that takes these Norm"):
        launch_cpu(_Encoder(cpu.default_stream), "mix", 1, norm(cpu))


def test_a_cpu_library_that_was_built_from_other_declarations_is_refused(monkeypatch):
    declarations = header._declarations().replace("float eps;", "double eps;")
    monkeypatch.setattr(header, "_declarations", lambda: declarations)
    with open_device("cpu") as dev, pytest.raises(greta.DeviceUnavailable, match="pip install"):
        greta.rms_norm(dev.empty(4))


def test_a_slang_kernel_does_not_compile_with_another_struct_than_its_own(vulkan):
    with pytest.raises(greta.CompileError, match="'shares' is not a member"):
        launch_slang(_Encoder(vulkan.default_stream), "mix", 1, norm(vulkan), THREADS=32, TOP_K=2)


@pytest.mark.parametrize("name", STRUCTS)
def test_slang_lays_a_struct_out_as_it_is_packed(tmp_path, name):
    """The C++ header asserts the same of its own."""
    source = tmp_path / "k.slang"
    source.write_text(
        "typealias Address = uint64_t;\n"
        "[numthreads(1, 1, 1)] void main() { *(uint*)uint64_t(a.firstWorkgroup) = 0; }"
    )
    struct = STRUCTS[name]
    try:
        code = slang.build(source, {}, generated=generated.arguments(struct, 0))
    except greta.CompileError as error:
        if "not installed" not in str(error):
            raise
        needs("slangpy")
    members = [field for field in struct.layout() if not field.type.listed]
    spills = members[-1].end(0) > spill.PUSHED  # The next test reads those that are not pushed.
    want = [
        field.offset + inner.offset
        for field in members
        if not spills or field.end(0) <= spill.KEPT
        for inner in fields.laid_out(field.type.members or {"": field.type})
    ]
    want += [spill.KEPT] * spills + [spill.PUSHED]
    assert [x.offset for x in reflection.reflect(code).constants] == want


def test_arguments_beyond_the_push_constants_reach_a_kernel_and_are_freed(vulkan):
    """Here they all come after 120 bytes, so that the kernel reads each from the buffer."""
    padding = make_dataclass("Padding", [(f"p{i}", fields.U32, 0) for i in range(30)], kw_only=True)

    @dataclass(kw_only=True)
    class Padded(structs.Norm, padding):
        pass

    def free():
        vulkan.synchronize()
        vulkan._dispatcher.collect()
        chunks = vulkan._dispatcher.driver._allocator._chunks
        return sum(chunk.buffer.size - sum(b - a for a, b in chunk.gaps) for chunk in chunks)

    struct, taken = norm(vulkan, Padded), []
    assert struct.layout()[30].offset == 120
    types = dict(X_TYPE=CODES[struct.x.dtype], OUT_TYPE=CODES[struct.out.dtype], ALIGNED=False)
    for eps in (0, 12.5, 37.5):
        work = _Encoder(vulkan.default_stream)
        launch_slang(work, "norm", 1, replace(struct, eps=eps), THREADS=32, **types)
        work.submit()
        np.testing.assert_allclose(
            struct.out.numpy(), np.array([[3, 4]]) / (12.5 + eps) ** 0.5, 1e-6
        )
        taken.append(free())
    assert taken[1] == taken[2]
