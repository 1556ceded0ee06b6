"""What RADV makes of greta's shaders for a Radeon 760M, with no card.

A process has one set of Vulkan drivers, so this runs in a process of its own.
"""

import ctypes
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from ctypes import byref, c_char, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import greta
from greta.diagnostics import random_model
from greta.diagnostics.cases import CASES
from greta.diagnostics.cases.table import random_blocks
from greta.drivers.vulkan import VulkanDriver, adapters
from greta.drivers.vulkan.loader import enumerate_all, instance
from greta.drivers.vulkan.structure import Structure, strings
from greta.intents import Route
from greta.kernels.slang.tiling import StreamTile
from greta.ops.experts import route
from tests.support import dry, guarded

_MACHINE = platform.machine()


class Mesa(NamedTuple):
    root: str  # under which its Debian packages are unpacked
    family: str  # its name for the card

    @property
    def manifest(self):
        folder = Path(self.root, "usr/share/vulkan/icd.d")
        own = folder / f"radeon_icd.{_MACHINE}.json"
        return own if own.exists() else folder / "radeon_icd.json"


VERSIONS = {
    22: Mesa("/", "gfx1103_r1"),  # Debian 12's own, which has no cooperative matrices
    25: Mesa(os.environ.get("GRETA_TEST_RADV_25", "/opt/radv-25"), "phoenix"),
}

_CAPTURE = 0x40 | 0x80  # a pipeline's statistics, and its internal representations
_HEAD = ("sType", c_uint32), ("pNext", c_void_p)
_TITLE = ("name", c_char * 256), ("description", c_char * 256)


class Shader(NamedTuple):
    name: str
    symbols: dict
    code: bytes  # SPIR-V
    wave: int
    statistics: dict
    listing: str

    def __str__(self):
        return f"{self.name}({', '.join(f'{k}={v}' for k, v in self.symbols.items())})"


def shaders(mesa, wave):
    """Every shader that the planner asks of this device, at that wave size."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("VK_", "GRETA_TEST_"))}
    environment = kept | dict(
        VK_DRIVER_FILES=str(mesa.manifest),
        LD_LIBRARY_PATH=str(Path(mesa.root, f"usr/lib/{_MACHINE}-linux-gnu")),
        RADV_FORCE_FAMILY=mesa.family,
        RADV_PERFTEST="cswave32" if wave == 32 else "",
        MESA_SHADER_CACHE_DISABLE="true",
        PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shaders")
        code = f"from tests.targets import radv; radv._compile_all({wave}, {str(path)!r})"
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)
        return pickle.loads(path.read_bytes())


def _compile_all(wave, path):
    driver = _open(wave)
    simulated = ("target", "memory_bytes", "shares_host_memory")
    facts = {name: value for name, value in vars(driver.info).items() if name not in simulated}
    dev, binaries = dry.device("spirv", **facts)
    _ask_for_everything(dev)
    found = []
    for (name, symbols, *_), program in dev._dispatcher.programs.items():
        binary = binaries[program.handle - 1]
        pipeline = driver.load(binary).handle.handle
        found.append(Shader(name, dict(symbols), binary.code, *_inspect(driver, pipeline)))
    Path(path).write_bytes(pickle.dumps(found))


# Other shapes are run in Q4_K_M alone.
FORMATS = dict.fromkeys(("random:1b", "random:8b", "random:30b-a3b"), ("bf16", "q4_k_m"))
FORMATS["random:gpt-oss-20b"] = ("mxfp4",)


def _ask_for_everything(dev):
    """The op table, which has every op and format, and every step of real models."""
    for case in (make() for make in CASES.values()):
        operands, _, outs = guarded.prepare(dev, case)
        guarded.launch(dev, case, operands, outs)
    for name, shape in list(random_model.SHAPES.items()):
        # Q4_K_M has two kinds of layer, and a model of two layers has both.
        random_model.SHAPES[name] = shape | dict(num_hidden_layers=2, full_attention_interval=2)
        for format in FORMATS.get(name, ["q4_k_m"]):
            with mock.patch("greta.ops.weight._fill", return_value=1.0):
                llm = greta.LLM(random_model.random_checkpoint(name, format), dev, context=4096)
            with llm:
                llm.generate([[1] * 512], max_tokens=2, ignore_eos=True)
                llm._engine.runner.warm_up()
    with mock.patch("greta.ops.weight._fill", return_value=1.0):
        for name, format in ("8b", "bf16"), ("8b", "q4_k_m"), ("30b-a3b", "q4_k_m"):
            model = random_model.random_checkpoint(f"random:{name}", format)
            with greta.LLM(model, dev, numerics="portable", context=4096, max_batch=1) as llm:
                llm.generate([[1] * 8], max_tokens=2, ignore_eos=True, repetition_penalty=1.1)
    _ask_for_byte_matrices(dev)
    x, grouped = dev.empty((1, 256)), dict(experts=256, top_k=8, groups=8, top_groups=4)
    route(Route(**grouped, scoring="sigmoid", numerics="portable"), x, x[0], x[0])


def _ask_for_byte_matrices(dev):
    """A Radeon gets this kernel from a search alone."""
    if not dev._info.byte_matrix_depth:
        return
    with mock.patch("greta.kernels.tuning.tile", return_value=StreamTile(16, 2, MATRIX=1)):
        for format, depth in product(("q4_k", "q5_k", "q6_k", "q8_0", "mxfp4"), (2048, 4096)):
            blocks = random_blocks(np.random.default_rng(0), format, 32, depth)
            greta.linear(dev.empty((16, depth)), greta.Weight(blocks, dev), phase="decode")


def _structure(number, *fields):
    """One of VK_KHR_pipeline_executable_properties, which greta's own binding does not need."""
    members = dict(structure_type=1000269000 + number, _fields_=(*_HEAD, *fields))
    return type("Executable", (Structure,), members)


_Feature = _structure(0, ("enabled", c_uint32))
_Pipeline = _structure(1, ("pipeline", c_uint64))
_Properties = _structure(2, ("stages", c_uint32), *_TITLE, ("subgroupSize", c_uint32))
_Executable = _structure(3, ("pipeline", c_uint64), ("index", c_uint32))
_Statistic = _structure(4, *_TITLE, ("format", c_uint32), ("value", c_uint64))
_Text = _structure(5, *_TITLE, ("isText", c_uint32), ("size", c_size_t), ("data", c_void_p))


def _open(wave):
    """greta's own driver, made to keep what the compiler says about each pipeline."""
    (adapter,) = adapters()
    create_device = instance().api.vkCreateDevice

    def with_extension(handle, description, *rest):
        given = description._obj
        listed = ctypes.cast(given.ppEnabledExtensionNames, ctypes.POINTER(ctypes.c_char_p))
        names = [listed[i].decode() for i in range(given.enabledExtensionCount)]
        names, feature = strings([*names, "VK_KHR_pipeline_executable_properties"]), _Feature()
        feature.pNext, feature.enabled = given.pNext, True
        given.pNext, given.ppEnabledExtensionNames = map(ctypes.addressof, (feature, names))
        given.enabledExtensionCount = len(names)
        return create_device(handle, description, *rest)

    def capturing(device, cache, count, description, *rest):
        description._obj.flags |= _CAPTURE
        return create_pipelines(device, cache, count, description, *rest)

    instance().api.vkCreateDevice = with_extension
    driver = VulkanDriver(replace(adapter, subgroup_size=wave))
    create_pipelines = driver._context.api.vkCreateComputePipelines
    driver._context.api.vkCreateComputePipelines = capturing
    return driver


def _inspect(driver, pipeline):
    def ask(what, subject):
        address = driver._context.api._find(f"vkGetPipelineExecutable{what}KHR".encode())
        command = ctypes.CFUNCTYPE(c_uint32, *[c_void_p] * 4)(address)
        return lambda *rest: command(driver._context.device, byref(subject), *rest)

    executable = _Executable(pipeline=pipeline)
    (properties,) = enumerate_all(ask("Properties", _Pipeline(pipeline=pipeline)), _Properties)
    statistics = enumerate_all(ask("Statistics", executable), _Statistic)
    fetch = ask("InternalRepresentations", executable)
    texts = enumerate_all(fetch, _Text)  # only their sizes
    buffers = {text.name: ctypes.create_string_buffer(text.size) for text in texts}
    for text in texts:
        text.data = ctypes.addressof(buffers[text.name])
    fetch(byref(c_uint32(len(texts))), (_Text * len(texts))(*texts))
    values = {each.name.decode(): each.value for each in statistics}
    return properties.subgroupSize, values, buffers[b"Assembly"].value.decode()
