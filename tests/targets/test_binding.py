"""The binding against the vendors' headers."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from greta.drivers.vendor import cuda, hip

api = import_module("greta.drivers.vendor.api")

HEADERS = {"cuda": ("nvidia", "cuda.h"), "hip": ("amd", "hip/hip_runtime_api.h")}
BINDINGS = {"cuda": cuda.Cuda, "hip": hip.Hip}
# What CUDA and HIP call each constant that they share.
SHARED = {
    "OUT_OF_MEMORY": ("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory"),
    "NO_DEVICE": ("CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice"),
    "NOT_READY": ("CUDA_ERROR_NOT_READY", "hipErrorNotReady"),
    "PEER_ALREADY_ENABLED": (
        "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED",
        "hipErrorPeerAccessAlreadyEnabled",
    ),
    "STREAM_NON_BLOCKING": ("CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking"),
    "EVENT_DISABLE_TIMING": ("CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming"),
    "HOST_PORTABLE": ("CU_MEMHOSTALLOC_PORTABLE", "hipHostMallocPortable"),
    "HOST_MAPPED": ("CU_MEMHOSTALLOC_DEVICEMAP", "hipHostMallocMapped"),
    "CAPTURE_RELAXED": ("CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed"),
    "POINTER_DEVICE_ORDINAL": (
        "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
        "HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
    ),
    "PARAM_BUFFER_POINTER": ("CU_LAUNCH_PARAM_BUFFER_POINTER", "HIP_LAUNCH_PARAM_BUFFER_POINTER"),
    "PARAM_BUFFER_SIZE": ("CU_LAUNCH_PARAM_BUFFER_SIZE", "HIP_LAUNCH_PARAM_BUFFER_SIZE"),
}
OWN = {
    "cuda": {
        "EVENT_RECORD_EXTERNAL": "CU_EVENT_RECORD_EXTERNAL",
        "MAX_DYNAMIC_SHARED": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
        "PROGRAMMATIC_STREAM_SERIALIZATION": "CU_LAUNCH_ATTRIBUTE_"
        "PROGRAMMATIC_STREAM_SERIALIZATION",
        "param_end": "CU_LAUNCH_PARAM_END",
        "sms": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
        "warp_size": "CU_DEVICE_ATTRIBUTE_WARP_SIZE",
        "shared_memory": "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        "integrated": "CU_DEVICE_ATTRIBUTE_INTEGRATED",
        "major": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "minor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    },
    "hip": {
        "MEMCPY_DEFAULT": "hipMemcpyDefault",
        "FUNCTION_MAX_THREADS": "HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK",
        "HOST_COHERENT": "hipHostMallocCoherent",
        "param_end": "HIP_LAUNCH_PARAM_END",
        "sms": "hipDeviceAttributeMultiprocessorCount",
        "warp_size": "hipDeviceAttributeWarpSize",
        "shared_memory": "hipDeviceAttributeMaxSharedMemoryPerBlock",
        "integrated": "hipDeviceAttributeIntegrated",
    },
}
STRUCTS = {
    "LaunchAttribute": "CUlaunchAttribute",
    "LaunchConfig": "CUlaunchConfig",
    "DeviceProperties": "hipDeviceProp_tR0600",
}
FATAL = {
    "cuda": [
        f"CUDA_ERROR_{name}"
        for name in (
            *("ECC_UNCORRECTABLE", "CONTAINED", "ILLEGAL_ADDRESS", "LAUNCH_TIMEOUT", "ASSERT"),
            *("HARDWARE_STACK_ERROR", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_PC"),
            *("INVALID_ADDRESS_SPACE", "LAUNCH_FAILED", "TENSOR_MEMORY_LEAK"),
            "MPS_CLIENT_TERMINATED",
        )
    ],
    "hip": [
        f"hipError{name}"
        for name in ("ECCNotCorrectable", "IllegalAddress", "LaunchTimeOut", "LaunchFailure")
    ],
}
PRELUDE = r"""
#include <cstddef>
#include <cstdio>
#include <type_traits>
#define QUOTED(name) #name
#define EXPANDED(name) QUOTED(name)
template <class Result, class... Parameters> void sizes(Result (*)(Parameters...)) {
    static_assert(sizeof(Result) == sizeof(int));
    static_assert((... && (std::is_scalar_v<Parameters> && !std::is_floating_point_v<Parameters>)));
    (std::printf("%zu ", sizeof(Parameters)), ...);
}
"""

pytestmark = pytest.mark.parametrize("vendor", BINDINGS)


@pytest.fixture
def printed(vendor, tmp_path):
    """What each of some C++ statements prints, given the header that Triton's wheel holds."""
    backend, header = HEADERS[vendor]
    (triton,) = importlib.util.find_spec("triton").submodule_search_locations

    def run(statements):
        body = "".join(f'{statement}; std::puts("");\n' for statement in statements)
        source, program = f"#include <{header}>{PRELUDE}int main() {{{body}}}", tmp_path / "probe"
        include = Path(triton, "backends", backend, "include")
        flags = ["-std=c++17", "-w", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
        command = [
            os.environ.get("CXX", "c++"),
            *flags,
            f"-I{include}",
            "-xc++",
            "-",
            "-o",
            program,
        ]
        subprocess.run(command, input=source, text=True, check=True)
        return subprocess.check_output([program], text=True).splitlines()

    return run


def numbers(printed, expressions):
    lines = printed(f'std::printf("%lld", (long long)({text}))' for text in expressions)
    return dict(zip(expressions, map(int, lines), strict=True))


def test_constants(vendor, printed):
    binding = BINDINGS[vendor]
    ours = {
        name: value
        for name, value in (vars(api) | vars(sys.modules[binding.__module__])).items()
        if re.fullmatch("[A-Z][A-Z_]+", name) and isinstance(value, int)
    } | dict(binding.attributes, param_end=binding.param_end)
    theirs = {name: pair[vendor == "hip"] for name, pair in SHARED.items()} | OWN[vendor]
    assert ours.keys() == theirs.keys(), "each constant needs its name in the header"
    assert {theirs[name]: ours[name] for name in ours} == numbers(printed, theirs.values())
    assert set(numbers(printed, FATAL[vendor]).values()) <= api._FATAL


def test_structs(vendor, printed):
    ours = {}
    for name, struct in vars(sys.modules[BINDINGS[vendor].__module__]).items():
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure):
            c = STRUCTS[name]
            ours[f"sizeof({c})"] = ctypes.sizeof(struct)
            ours[f"alignof({c})"] = ctypes.alignment(struct)
            for field, _ in struct._fields_:
                if not field.startswith("_"):
                    ours[f"offsetof({c}, {field})"] = getattr(struct, field).offset
                    ours[f"sizeof({c}::{field})"] = getattr(struct, field).size
    assert ours
    assert ours == numbers(printed, ours)


def test_symbols_and_their_parameters(vendor, printed):
    """Where the header renames a function, as to cuMemAlloc_v2, the old name is an older call."""
    binding = BINDINGS[vendor]
    parameters = {**api.PARAMETERS, **binding.own_parameters}
    assert parameters.keys() == binding.symbols.keys()
    theirs = printed(
        f'std::printf("%s ", EXPANDED({symbol})); sizes((decltype(&{symbol}))nullptr)'
        for symbol in binding.symbols.values()
    )
    assert [line.split() for line in theirs] == [
        [symbol, *(str(ctypes.sizeof(kind)) for kind in parameters[role])]
        for role, symbol in binding.symbols.items()
    ]
