"""Every shader that the planner asks for is fit for a Radeon 760M, as RADV compiles it."""

import re
from array import array
from pathlib import Path

import pytest

from greta.compilers import spirv
from greta.intents.formats import FORMATS
from greta.kernels import slang
from greta.kernels.slang.products import decoder
from tests.support.devices import needs
from tests.targets import radv

# Shader, Int64, Int16, Int8, 16-bit and 8-bit storage buffers, and addresses: all that greta needs.
CAPABILITIES = {1, 11, 22, 39, 4433, 4448, 5347}
DOT_PRODUCTS = {6018, 6019}
SPILLS = ("Spilled SGPRs", "Spilled VGPRs", "Scratch size")


def faults(shader):
    statistics, words = shader.statistics, array("I", shader.code)
    yield from (f"has {name}: {statistics[name]}" for name in SPILLS if statistics[name])
    # A compute unit has 64 KiB of LDS and two SIMDs, and is to hold two workgroups of four waves.
    # Only a search can give it one of 16 waves, which fills it alone.
    alone = shader.name == "linear_dot_matrix" and shader.symbols["FAN"] == 16
    if statistics["LDS size"] > (64 if alone else 32) << 10:
        yield f"takes {statistics['LDS size']:,} bytes of LDS"
    if statistics["Subgroups per SIMD"] < 4:
        yield "leaves room for fewer than four waves a SIMD"
    exact = shader.name == "portable_linear" and shader.symbols["FORMAT"] in ("bf16", "f16")
    fuses = re.search(r"v_(fma|mad|mac)\w*_f32", shader.listing)
    if "PORTABLE" in shader.symbols and fuses and not exact:
        yield "fuses a product that is not exact with a sum"
    if "SUBGROUP" in shader.symbols:
        yield from ["has no v_wmma"] * ("v_wmma" not in shader.listing)
        return
    declared = {operands[1] for opcode, operands in spirv.instructions(shader.code) if opcode == 17}
    if words[1] > 0x10500 or declared - CAPABILITIES - DOT_PRODUCTS:
        yield f"needs more than greta asks of a device: SPIR-V {words[1]:x}, {declared}"


def product_faults(shader):
    """Those of a quantised product in integers."""
    if "v_dot4" not in shader.listing:
        yield "has no v_dot4"
    if re.search(r"global_load_[ui]8", shader.listing):
        yield "loads single bytes"


@pytest.mark.parametrize(("version", "wave"), [(22, 64), (25, 64), (25, 32)])
def test_nothing_spills_and_products_hold_the_instructions_made_for_them(version, wave):
    """One test, as the shaders take a while to compile."""
    if not (mesa := radv.VERSIONS[version]).manifest.exists():
        needs(f"{mesa.manifest} (Debian's mesa-vulkan-drivers {version})")
    shaders = radv.shaders(mesa, wave)
    assert max(shader.wave for shader in shaders) == wave  # Later versions narrow a small group.
    found = [f"{shader} {fault}" for shader in shaders for fault in faults(shader)]

    sources = Path(slang.__file__).parent.glob("*.slang")
    kernels = {path.stem for path in sources if "void main(" in path.read_text("utf-8")}
    with_matrices = {"stage", "linear_matrix", "linear_dot_matrix", "attention_matrix"}
    missed = with_matrices if version == 22 else {"linear_dot_tiles", "linear_vector"}
    assert kernels - {shader.name for shader in shaders} == missed
    products = [s for s in shaders if s.name in ("linear_dot_stream", "linear_dot_tiles")]
    found += [f"{shader} {fault}" for shader in products for fault in product_faults(shader)]
    for format in (name for name, entry in FORMATS.items() if entry.integral):
        serving = {s.name for s in products if decoder(format).items() <= s.symbols.items()}
        assert serving == {"linear_dot_stream", "linear_dot_tiles"} - missed, format
    assert not found, "\n".join(found)
