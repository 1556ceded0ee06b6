"""What goes wrong with Vulkan on users' machines."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import greta
from greta.compilers import slang, spirv
from greta.drivers.commands import Allocation
from greta.drivers.vulkan import VulkanDriver, adapter, float_controls, heaps, pacing
from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan.heaps import MemoryType
from greta.kernels import slang as kernels
from greta.kernels.slang import generated, products, tiling
from greta.kernels.structs import Steer
from tests.support.devices import needs, vulkan_adapter, vulkan_name
from tests.support.paths import ROOT

MIB, GIB = 1 << 20, 1 << 30


def python(code, **environment):
    drivers = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES") if "VK_ICD_FILENAMES" in environment else ()
    env = {
        k: v
        for k, v in os.environ.items()
        if k not in (*drivers, "VK_KHRONOS_VALIDATION_LOG_FILENAME")
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=env | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_binding_is_current():
    generator = pytest.importorskip("vulkan_object") and runpy.run_path(
        ROOT / "tools/generate_vulkan_binding.py"
    )
    assert generator["generate"]() == Path(vk.__file__).read_text("utf-8")


def test_the_validation_layer_is_listening():
    if not os.environ.get("GRETA_TEST_VALIDATION"):
        needs("Vulkan's validation layer, with GRETA_TEST_VALIDATION=1")
    misaligned_fill = f"""
import greta
from greta.drivers.commands import Fill
dev = greta.device({vulkan_name()!r})
x = dev.empty(9, "uint8")
dev._dispatcher.record([Fill(x[1:]._span(), 0)])
"""
    assert "VUID-vkCmdFillBuffer-dstOffset" in python(misaligned_fill)


def test_a_broken_driver_is_skipped_and_the_drivers_variable_is_honoured(tmp_path):
    name = vulkan_name()
    (tmp_path / "junk.so").write_text("not a library")
    manifest = {
        "file_format_version": "1.0.0",
        "ICD": {"library_path": str(tmp_path / "junk.so"), "api_version": "1.3.0"},
    }
    (broken := tmp_path / "broken.json").write_text(json.dumps(manifest))
    listed = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")
    working = (
        [listed]
        if listed
        else [
            str(p) for top in ("/usr/share", "/etc") for p in Path(top).glob("vulkan/icd.d/*.json")
        ]
    )
    code = f"import greta; print(greta.device([{name!r}, 'cpu']).kind)"
    assert python(code, VK_ICD_FILENAMES=os.pathsep.join([str(broken), *working])) == "vulkan\n"
    assert python(code, VK_ICD_FILENAMES=str(broken)) == "cpu\n"


def test_one_card_under_two_drivers_is_one_card_but_twins_are_two():
    radv, amdvlk = vk.DRIVER_ID_MESA_RADV, 2
    listed = [
        (b"A", amdvlk),
        (b"A", radv),
        (b"B", radv),
        (b"C", 14),
        (b"C", 14),
        (b"D", vk.DRIVER_ID_MESA_DOZEN),
        (b"D", 4),
    ]
    kept = adapter.distinct(vulkan_adapter(uuid=uuid, driver_id=driver) for uuid, driver in listed)
    assert [(a.uuid, a.driver_id) for a in kept] == [
        (b"A", radv),
        (b"B", radv),
        (b"C", 14),
        (b"C", 14),
        (b"D", 4),
    ]


AMD = dict(driverID=vk.DRIVER_ID_AMD_PROPRIETARY)
RDNA_3 = "integerDotProduct4x8BitPackedMixedSignednessAccelerated"


@pytest.mark.parametrize(
    ("properties", "multiplies"),
    [
        (AMD | {RDNA_3: False}, False),
        (AMD | {RDNA_3: True}, True),
        (dict(subgroupSupportedOperations=0xFF ^ vk.SUBGROUP_FEATURE_VOTE_BIT), False),
        (dict(subgroupSupportedOperations=0xFF ^ vk.SUBGROUP_FEATURE_SHUFFLE_BIT), False),
    ],
)
def test_cooperative_matrices_are_used_only_with_all_that_their_kernels_need(
    monkeypatch, properties, multiplies
):
    if not (real := vulkan_adapter()).matrix_size:
        needs("a Vulkan driver with cooperative matrices (conda-forge's mesa-lavapipe)")
    api = adapter.instance().api
    ask = api.vkGetPhysicalDeviceProperties2

    def changed(handle, answer):
        ask(handle, answer)
        link = answer._obj
        while link := link._alive.get("pNext"):
            for name in properties.keys() & dict(link._fields_).keys():
                setattr(link, name, properties[name])

    monkeypatch.setattr(api, "vkGetPhysicalDeviceProperties2", changed)
    assert bool(adapter._describe(real.handle).matrix_size) == multiplies


def test_a_weight_is_split_at_the_allocation_limit_and_a_tensor_names_it():
    dev = greta.Device(VulkanDriver(vulkan_adapter(max_allocation=MIB)))
    matrix = np.random.default_rng(0).integers(-3, 4, (1500, 1024)).astype(np.float16)
    weight, x = greta.Weight(matrix, dev), np.ones((1, 1024), np.float32)
    assert len(weight._segments) == 4
    for phase in ("prefill", "decode"):
        np.testing.assert_array_equal(
            greta.linear(dev.tensor(x), weight, phase=phase).numpy(), x @ matrix.T
        )
    np.testing.assert_array_equal(
        greta.embedding(dev.tensor([1499, 3]), weight).numpy(), matrix[[1499, 3]]
    )
    with pytest.raises(greta.OutOfMemory, match="maxMemoryAllocationSize"):
        dev.tensor(matrix)


def test_a_tensor_may_exceed_the_range_of_a_binding():
    """lavapipe, like Dozen, binds at most 128 MiB."""
    dev = greta.device(vulkan_name())
    table = dev.empty((150_000, 1024), "float16")
    greta.fill(table[-1], 7)
    assert (greta.embedding(dev.tensor([149_999]), table).numpy() == 7).all()


class Paper:
    """Buffers that exist only as numbers."""

    def __init__(self):
        self.by_heap, self.top = {}, 1 << 40

    def create(self, size, memory_type):
        self.by_heap[memory_type.heap] = self.by_heap.get(memory_type.heap, 0) + size
        self.top += size
        return Allocation(self.top - size, size, None, memory_type.heap)

    def destroy(self, buffer):
        self.by_heap[buffer.handle] -= buffer.size


def allocator(sizes, types, discrete):
    paper = Paper()
    return paper, heaps.SubAllocator(
        paper, lambda kind: heaps.candidates(types, sizes, kind, discrete), lambda: sizes, 2 * GIB
    )


def test_an_apu_spreads_a_model_over_all_its_heaps():
    types = [
        MemoryType(0, 0, local=False, mapped=True, cached=False),
        MemoryType(1, 1, local=True, mapped=True, cached=False),
    ]
    paper, memory = allocator([4 * GIB, 8 * GIB], types, discrete=False)
    assert len([memory.allocate(128 * MIB, "device") for _ in range(80)]) == 80
    assert paper.by_heap == {1: 8 * GIB, 0: 2 * GIB}


def test_a_discrete_card_keeps_a_model_in_its_own_large_heap():
    types = [
        MemoryType(0, 2, local=True, mapped=True, cached=False),
        MemoryType(1, 1, local=False, mapped=True, cached=True),
        MemoryType(2, 0, local=True, mapped=False, cached=False),
    ]
    paper, memory = allocator([8 * GIB, 16 * GIB, GIB // 4], types, discrete=True)
    for _ in range(8):
        memory.allocate(GIB, "device")
    with pytest.raises(greta.OutOfMemory):
        memory.allocate(MIB, "device")
    memory.allocate(GIB, "pinned")
    assert paper.by_heap == {0: 8 * GIB, 1: GIB}


@pytest.mark.parametrize("seed", range(5))
def test_the_sub_allocator_gives_every_byte_back(seed):
    paper, memory = allocator([8 * GIB], [MemoryType(0, 0, True, True, True)], discrete=False)
    random = np.random.default_rng(seed)
    live = [memory.allocate(256 * int(2 ** random.uniform(0, 14)), "device") for _ in range(500)]
    assert paper.by_heap[0] < sum(a.size for a in live) + 128 * MIB
    for index in random.permutation(len(live)):
        memory.free(live[index])
    assert paper.by_heap == {0: 0}


@pytest.mark.parametrize("kind", ["integrated", "discrete"])
def test_only_a_discrete_card_stages(kind):
    dev = greta.Device(VulkanDriver(vulkan_adapter(kind=kind)))
    before = greta.telemetry.counters().get("memory.staged_bytes", 0)
    assert dev.tensor([1, 2], "int32").numpy().tolist() == [1, 2]
    staged = greta.telemetry.counters().get("memory.staged_bytes", 0) - before
    assert staged == (16 if kind == "discrete" else 0)


def test_a_long_prompt_on_an_apu_is_cut_into_short_submissions():
    dev = greta.Device(VulkanDriver(vulkan_adapter(kind="integrated")))

    def submissions(context):
        cache = greta.KVCache(dev, layers=1, kv_heads=8, head_dim=128, pages=context // 16)
        q, table = dev.empty((1, 32, 512, 128)), dev.empty((1, cache.pages), "int32")
        with dev.stream().capture() as graph:
            greta.paged_attention(q, cache, 0, table, dev.tensor([context], "int32"))
        (launch,) = graph._commands
        assert launch.flops == 4 * 32 * 512 * context * 128
        planned = pacing.into_submissions([[launch]], pacing.INTEGRATED, 65535)
        assert len(planned) == len(graph._batch.recording.buffers)
        longest = max(sum(piece.workgroups for piece in pieces) for pieces in planned)
        assert longest / launch.workgroups * pacing.INTEGRATED.seconds(launch) <= 0.5
        return len(planned)

    assert 1 == submissions(1024) < submissions(16000) < submissions(30000)


def test_work_over_several_submissions_is_right(monkeypatch):
    monkeypatch.setattr(pacing, "SUBMISSION_SECONDS", 1e-7)
    dev = greta.Device(VulkanDriver(vulkan_adapter()))
    x = dev.tensor(np.arange(50_000))
    with dev.stream().capture() as graph:
        y = greta.add(greta.mul(x, 2)[1:], x[:-1])
    assert len(graph._batch.recording.buffers) > 10
    graph.launch()
    np.testing.assert_array_equal(y.numpy(), 3 * np.arange(49_999) + 2)


def test_a_long_copy_or_fill_is_cut_too(monkeypatch):
    monkeypatch.setattr(pacing, "SUBMISSION_SECONDS", 1e-7)
    dev = greta.Device(VulkanDriver(vulkan_adapter()))
    values = np.arange(600_000, dtype=np.int32)
    x, y = dev.tensor(values), dev.tensor(-values)
    with dev.stream().capture() as graph:
        greta.copy(y[1:-1], x[2:])
        greta.fill(x[1:-1], 7)
    assert len(graph._batch.recording.buffers) == 6
    graph.launch()
    np.testing.assert_array_equal(y.numpy(), np.r_[0, values[2:], -values[-1]])
    np.testing.assert_array_equal(x.numpy(), np.r_[0, np.full(599_998, 7), values[-1]])


@pytest.mark.parametrize(
    ("independence", "lacks", "denormal", "rounding"),
    [
        ("ALL", "", {16}, {16, 32}),
        ("32_BIT_ONLY", "", {16, 64}, {16, 32, 64}),
        ("32_BIT_ONLY", "Float64", set(), {32}),
        ("NONE", "Float64", set(), set()),
    ],
)
def test_float_controls_keep_to_what_a_device_allows(independence, lacks, denormal, rounding):
    about = vk.PhysicalDeviceVulkan12Properties()
    for name, _ in about._fields_:
        if name.endswith("Independence"):
            setattr(about, name, getattr(vk, f"SHADER_FLOAT_CONTROLS_INDEPENDENCE_{independence}"))
        elif name.startswith("shader") and not (lacks and name.endswith(lacks)):
            setattr(about, name, True)
    source, arguments = (
        Path(kernels.__file__).with_name("steer.slang"),
        generated.arguments(Steer, 0),
    )
    plain = slang.build(source, {"THREADS": 256}, generated=arguments)
    modes = float_controls.offered(about)
    code = float_controls.apply(plain, modes)
    declared = [words[2:] for opcode, words in spirv.instructions(code) if opcode == 16]
    widths = [{w[1] for w in declared if w[0] == mode} for mode in (4459, 4461, 4462)]
    assert widths == [denormal, {32}, rounding]
    assert float_controls.apply(code, modes) == code


@pytest.mark.parametrize("format", ["bf16", "q4_0"])
def test_the_matrix_tile_with_the_loads_of_wave64(monkeypatch, format):
    """There a thread may bring just one part of the left side, as it does here."""
    dev = greta.Device(VulkanDriver(vulkan_adapter()))
    side = dev._info.matrix_size
    if side != dev._info.subgroup_size:
        pytest.skip("only lavapipe's matrices are as wide as a subgroup")
    tile = tiling.MatrixTile(DOWN=2, ACROSS=4, TALL=1, WIDE=2)
    monkeypatch.setattr(products, "matrix_tile", lambda *_: tile)
    random = np.random.default_rng(0)
    matrix, x = (random.integers(-7, 8, (n, 96)).astype(np.float32) for n in (70, 37))
    matrix[:, ::32] = -8  # Q4_0 then holds every value exactly.
    y = greta.linear(dev.tensor(x), greta.Weight(matrix, dev, format))
    np.testing.assert_array_equal(y.numpy(), x @ matrix.T)


def test_a_lost_device_fails_clearly_until_it_is_opened_again(monkeypatch):
    dev = greta.device(vulkan_name())
    api, x = dev._dispatcher.driver._context.api, dev.tensor([1])
    monkeypatch.setattr(
        api, "vkQueueSubmit", lambda *_: api.check("vkQueueSubmit", vk.ERROR_DEVICE_LOST)
    )
    with pytest.raises(greta.DeviceLost, match="VK_ERROR_DEVICE_LOST"):
        greta.add(x, 1)
    monkeypatch.undo()
    assert not dev.healthy
    with pytest.raises(greta.DeviceLost, match="open it again"):
        x.numpy()
    rebuilt = greta.device(vulkan_name())
    assert rebuilt.healthy
    assert greta.add(rebuilt.tensor([1]), 1).numpy() == 2
