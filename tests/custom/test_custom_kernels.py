"""`greta.Kernel` in each language, on the devices that run it."""

import itertools
import runpy
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import greta
from tests.support.devices import NAMES, need_cuda_c, open_device, public_name
from tests.support.paths import EXAMPLES
from tests.support.user_kernels import CUDA, SLANG, TRITON

LANGUAGES = {"vulkan": ["slang"], "cuda": ["cuda", "triton"], "rocm": ["cuda", "triton"]}
PAIRS = [(name, language) for name in NAMES for language in LANGUAGES.get(name, ())]


@pytest.fixture(params=PAIRS, ids="-".join)
def pair(request):
    name, language = request.param
    if language == "cuda":
        need_cuda_c(name)
    return greta.device(public_name(name)), language


@pytest.fixture
def dev(pair):
    return pair[0]


@pytest.fixture
def make(pair, tmp_path):
    """The kernel `number` from a file of the user's, with pieces of its text replaced."""
    language = pair[1]
    suffix, text = dict(slang=("slang", SLANG), cuda=("cu", CUDA), triton=("py", TRITON))[language]

    def made(*changes):
        path = tmp_path / f"my kérnel.{suffix}"
        path.write_text(reduce(lambda text, change: text.replace(*change), changes, text), "utf-8")
        if language == "triton":  # in a module that no other process could import
            return greta.Kernel(runpy.run_path(str(path), run_name="__main__")["number"])
        kernel = greta.Kernel(path)
        block = dict(block=64) if language == "cuda" else {}
        return lambda *arguments, **named: kernel(*arguments, **block | named)

    return made


def test_the_example_runs_in_a_graph(pair, capsys):
    dev, language = pair
    runpy.run_path(str(EXAMPLES / "own_kernel.py"))["main"](dev, language)
    assert capsys.readouterr().out.startswith("sum 3000000,")


def test_a_grid_of_three_axes_with_mixed_scalars_on_a_stream(dev, make):
    out, stream = dev.empty(24), dev.stream()
    greta.fill(out, -1, stream=stream)
    make()(out, 200, -3 << 32, 0.5, grid=(2, 3, 4), stream=stream)
    doubled = greta.add(out, out, stream=stream)
    np.testing.assert_array_equal(doubled.numpy(), 2 * (np.arange(24) / 2 + 197))


def test_a_mask_may_be_a_tensor_of_bool_or_of_uint8(pair, make):
    dev, language = pair
    old, new = dict(
        slang=("uint8_t flag", "uint8_t* flag"),
        cuda=("unsigned char flag", "const bool* flag"),
        triton=("flag: tl.uint8", "flag"),
    )[language]
    kernel = make(
        (old, new), ("+ flag", "+ tl.load(flag + i)" if language == "triton" else "+ flag[i]")
    )
    values = np.arange(24) % 3 - 1
    mask = dev.tensor(values, "float32") > 0
    for given in (mask, greta.cast(mask, "uint8")):
        kernel(out := dev.empty(24), given, 1 << 32, 0.0, grid=(2, 3, 4))
        np.testing.assert_array_equal(out.numpy(), 1 + (values > 0))


def test_wrong_arguments_are_named_and_nothing_runs(dev, make):
    kernel, out, wide = make(), dev.tensor(np.zeros(24), "float32"), -3 << 32
    for arguments, named, message in [
        ((out, 1, wide), {}, "number takes"),
        ((out, 1, wide, 1.0), dict(extra=1), "extra"),
        ((dev.empty(24, "int32"), 1, wide, 1.0), {}, "takes a tensor of float32; got .*int32"),
        ((np.zeros(24), 1, wide, 1.0), dict(stream=dev.stream()), "from_dlpack"),
        ((out, 256, wide, 1.0), {}, "from 0 to 255; got 256"),
        ((out, 1.5, wide, 1.0), {}, "whole number"),
        ((out, 1, wide, out), {}, "takes a number"),
        ((out, 1, wide, 1.0), dict(grid=(1, 70000)), "at most"),
        ((out, 1, wide, 1.0), dict(grid=(1, 1, 1, 1)), "one to three"),
        ((out, 1, wide, 1.0), dict(grid=-1), "negative"),
        ((out, 1, wide, 1.0), dict(block=4096), "block"),
        ((out, 1, wide, 1.0), dict(shared_bytes=1 << 30), "shared"),
    ]:
        with pytest.raises(greta.InvalidArgument, match=message):
            kernel(*arguments, **dict(grid=1) | named)
    kernel(out, 1, wide, 1.0, grid=0)
    assert not out.numpy().any()
    with pytest.raises(greta.Unsupported, match="but the work is for cpu"):
        kernel(greta.device("cpu").empty(24), 1, wide, 1.0, grid=1)


def test_a_compile_error_shows_the_users_line(pair, make):
    dev, language = pair
    with pytest.raises(greta.CompileError) as caught:
        make(("a * i", "a * oops"))(dev.empty(24), 1, 1 << 40, 1.0, grid=1)
    where = dict(slang="slang:6", cuda="cu(7)" if dev.kind == "cuda" else "cu:7", triton="py:8")
    assert f"my kérnel.{where[language]}" in str(caught.value)
    assert "a * oops + flag" in str(caught.value)


def test_a_kernel_is_cached_on_disk_by_its_text(dev, make, tmp_path, monkeypatch):
    monkeypatch.setenv("GRETA_CACHE_DIR", str(tmp_path / "cache"))
    compiled, out = [], dev.empty(24)
    stop = greta.telemetry.subscribe(lambda name, _: compiled.append(name == "kernel.compiled"))
    try:
        for changes, count, value in ([], 1, 3), ([], 1, 3), ([("+ flag", "- flag")], 2, -1):
            make(*changes)(out, 2, 1 << 32, 1.0, grid=1)
            assert (sum(compiled), out.numpy()[0]) == (count, value)
    finally:
        stop()


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("vulkan")])
def test_slang_with_an_import_a_push_constant_block_and_shared_memory(name, tmp_path):
    public_name("vulkan")
    (tmp_path / "kernel.slang").write_text("""
        import helper;
        struct Arguments { float4* x; float2 weights; }
        [[vk::push_constant]] ConstantBuffer<Arguments> a;
        groupshared float4 held[8];
        [numthreads(8, 1, 1)] void other() {}
        [numthreads(8, 1, 1)] void reverse(uint t : SV_GroupIndex) {
            held[t] = a.x[t];
            GroupMemoryBarrierWithGroupSync();
            a.x[t] = held[7 - t] * a.weights.x + a.weights.y * factor() + BIAS;
        }""")
    values = np.arange(32, dtype=np.float32).reshape(8, 4)
    with open_device(name) as dev:
        for factor in (1, 10):
            (tmp_path / "helper.slang").write_text(f"float factor() {{ return {factor}; }}")
            kernel = greta.Kernel(tmp_path / "kernel.slang", "reverse", defines=dict(BIAS=5))
            kernel(x := dev.tensor(values), weights=(2, 3), grid=1)
            np.testing.assert_array_equal(x.numpy(), 2 * values[::-1] + 3 * factor + 5)
        for kind, operation in itertools.product(("float16", "float32"), ("add", "max")):
            atomic = f"void k(uniform Atomic<{kind}_t>* y) {{ y.{operation}(1); }}"
            with pytest.raises(greta.Unsupported, match="needs VK_EXT_shader_atomic_float"):
                greta.Kernel(f"[numthreads(1, 1, 1)] {atomic}")(dev.empty(1, kind), grid=1)
        wide = "[numthreads(2, 1, 1)] void k(uniform int64_t* y) { *y = WaveActiveSum(1ll << 40); }"
        greta.Kernel(wide)(total := dev.tensor(np.zeros(1, np.int64)), grid=1)
        assert total.numpy() == 1 << 41
        bound = "RWStructuredBuffer<float> y; [numthreads(1, 1, 1)] void k() { y[0] = 1; }"
        with pytest.raises(greta.Unsupported, match=r"binds y.*uniform float\* x"):
            greta.Kernel(bound)(grid=1, stream=dev.stream())


@pytest.mark.skipif("cuda" not in NAMES, reason="GRETA_TEST_DEVICES leaves cuda out")
def test_a_cuda_template_with_halves_a_block_of_two_axes_and_much_shared_memory():
    source = """
        #include <cuda_fp16.h>
        template <class T> __global__ void transpose(const T* x, T* y) {
          extern __shared__ char bytes[];
          T* tile = reinterpret_cast<T*>(bytes + 90000);
          tile[threadIdx.y * 16 + threadIdx.x] = x[threadIdx.y * 16 + threadIdx.x];
          __syncthreads();
          y[threadIdx.y * 16 + threadIdx.x] = tile[threadIdx.x * 16 + threadIdx.y];
        }"""
    need_cuda_c("cuda")
    dev, values = greta.device("cuda"), np.arange(256, dtype=np.float16).reshape(16, 16)
    x, y = dev.tensor(values), dev.empty((16, 16), "float16")
    greta.Kernel(source, "transpose<__half>")(x, y, grid=1, block=(16, 16), shared_bytes=100_000)
    np.testing.assert_array_equal(y.numpy(), values.T)


@pytest.mark.parametrize(
    ("source", "named", "message"),
    [
        ("saxpy.cu", {}, "pathlib.Path"),
        (Path("absent.cu"), {}, "cannot read.*absent.cu"),
        ("__global__ void a() {} __global__ void b() {}", {}, r"\['a', 'b'\]; name one"),
        ("__global__ void a() {}\0", {}, "NUL"),
        (CUDA, dict(language="glsl"), "not 'glsl'"),
        (CUDA, dict(options="-O3"), "list of flags"),
        (len, {}, "triton.jit function"),
    ],
)
def test_what_is_no_kernel_is_refused(source, named, message):
    with pytest.raises(greta.InvalidArgument, match=message):
        greta.Kernel(source, **named)
