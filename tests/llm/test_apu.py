"""An 8B model on a Ryzen 5 8600G with 16 GB: greta's own driver, over a Vulkan on paper."""

import pytest

import greta
from greta.diagnostics.random_model import random_checkpoint
from greta.drivers.commands import Launch
from greta.drivers.vulkan import pacing
from greta.drivers.vulkan.heaps import MemoryType
from greta.llm.engine.batch import StepShape
from greta.llm.layers.state import PAGE_SIZE
from tests.support.machines import GIB, MIB
from tests.support.paper_vulkan import EMPTY_MODULE, PaperContext

VRAM, GTT = 2 * GIB, 6758 * MIB
# GTT, then VRAM. RADV may also report their sum as a third and two thirds.
HEAPS = {"as they are": (GTT, VRAM), "in thirds": ((VRAM + GTT) // 3, 2 * (VRAM + GTT) // 3)}
TYPES = (
    MemoryType(0, 1, local=True, mapped=False, cached=False),
    MemoryType(2, 0, local=False, mapped=True, cached=False),
    MemoryType(3, 1, local=True, mapped=True, cached=False),
    MemoryType(5, 0, local=False, mapped=True, cached=True),
)
FILE_BYTES, LAYER_WEIGHTS = 4.9e9, 6.97e9  # of Llama 3.1 8B in Q4_K_M


@pytest.fixture
def apu(machine, monkeypatch):
    """Opens the device that `auto` takes, and gives its API too."""
    monkeypatch.setattr("greta.drivers.vulkan.driver.Context", PaperContext)
    monkeypatch.setattr("greta.hardware.opening.adapters", lambda: machine.adapters)
    monkeypatch.setattr("greta.compilers.slang.build", lambda *_: EMPTY_MODULE)
    monkeypatch.setattr("greta.ops.weight._fill", lambda *_: 1.0)  # No weight is ever written.
    opened = []

    def open_apu(heaps, available=11 * GIB):
        total = available + 2 * GIB  # A desktop holds that much, and some of the VRAM.
        machine.write(
            {"/proc/meminfo": f"MemTotal: {total >> 10} kB\nMemAvailable: {available >> 10} kB"}
        )
        sizes = dict(vram_total=VRAM, vram_used=500 * MIB, gtt_total=sum(heaps) - VRAM, gtt_used=0)
        machine.amd(0, 110003, **{f"mem_info_{name}": size for name, size in sizes.items()})
        limits = dict(max_allocation=4 * GIB - 4, matrix_size=None, integer_dots=True)
        memory = dict(heap_sizes=heaps, memory_types=TYPES)
        machine.adapter("RADV GFX1103_R1", 0, 0, kind="integrated", **limits, **memory)
        opened.append(greta.device())
        return opened[-1], opened[-1]._dispatcher.driver._context.api

    yield open_apu
    for dev in opened:
        dev.close()


@pytest.mark.parametrize(
    "heaps", ["in thirds", pytest.param("as they are", marks=pytest.mark.slow)]
)
def test_8b_q4_k_m_is_placed_with_a_context_of_4096(apu, heaps):
    dev, api = apu(HEAPS[heaps])
    with greta.LLM(random_checkpoint("random:8b:q4_k_m"), dev) as llm:
        assert llm.context == 4096
        (answer,) = llm.generate([[1] * 4090], max_tokens=6, ignore_eos=True)
        assert len(answer.token_ids) == 6
        assert FILE_BYTES + 4096 * 32 * 2 * 1024 * 2 < sum(api.used) < VRAM + GTT - GIB


def test_qwen3_5_9b_q4_k_m_is_placed_with_a_context_of_32768(apu):
    dev, api = apu(HEAPS["in thirds"])
    with greta.LLM(random_checkpoint("random:qwen3.5-9b:q4_k_m"), dev, context=32768) as llm:
        (answer,) = llm.generate([[1] * 32762], max_tokens=6, ignore_eos=True)
        assert len(answer.token_ids) == 6
        assert 5.2e9 + 32768 * 8 * 2 * 1024 * 2 < sum(api.used) < VRAM + GTT - 500 * MIB


def test_8b_in_16_bits_is_refused_before_anything_is_allocated(apu):
    dev, api = apu(HEAPS["in thirds"])
    with pytest.raises(greta.OutOfMemory, match="--quantize q4_0"):
        greta.LLM(random_checkpoint("random:8b"), dev)
    assert not any(api.used)


@pytest.mark.slow
@pytest.mark.parametrize("context", [4096, 131072])
def test_no_submission_is_planned_to_last_over_half_a_second(apu, context):
    """The model's longest context needs more memory than 16 GB."""
    dev, api = apu((16 * GIB, 32 * GIB), available=60 * GIB)
    with greta.LLM(random_checkpoint("random:8b:q4_k_m"), dev, context=context) as llm:
        runner = llm._engine.runner
        for phase, rows, width in (("prefill", 4, 128), ("decode", 1, 1), ("decode", 16, 1)):
            pages = context // PAGE_SIZE
            step = runner._step(StepShape(phase, min(rows, runner._rows), width, pages))
            graph = step._pipelines[0].legs[0].graph
            launches = [command for command in graph._commands if isinstance(command, Launch)]

            # What the launches declare is no less than the model's arithmetic demands.
            if phase == "prefill":
                flops = 512 * (2 * LAYER_WEIGHTS + 32 * 4 * 4096 * context)
                assert sum(launch.flops for launch in launches) >= flops
            else:
                nbytes = LAYER_WEIGHTS * 4.5 / 8 + 32 * 2 * 1024 * 2 * context
                assert sum(launch.nbytes for launch in launches) >= nbytes

            api.submissions.clear()
            graph.launch()
            costs = iter(
                [(launch.workgroups, pacing.INTEGRATED.seconds(launch)) for launch in launches]
            )
            assert max(planned_seconds(api.submissions, costs)) <= 0.5 + 1e-9
            assert next(costs, None) is None


def planned_seconds(submissions, costs):
    """Of each submission, from the groups that were really dispatched in it."""
    left = 0
    for dispatches in submissions:
        total = 0
        for count in dispatches:
            if not left:
                groups, seconds = next(costs)
                left = groups
            left, total = left - count, total + seconds * count / groups
        yield total
    assert left == 0
