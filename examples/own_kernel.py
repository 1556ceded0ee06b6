"""One kernel of your own in each language, in a graph with one of greta's.

python examples/own_kernel.py [DEVICE [slang | cuda | triton]]
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import greta

HERE, BLOCK = Path(__file__).parent, 256


def in_slang():
    return greta.Kernel(HERE / "saxpy.slang")


def in_cuda():
    return partial(greta.Kernel(HERE / "saxpy.cu"), block=BLOCK)


def in_triton():
    import triton
    import triton.language as tl

    @triton.jit
    def saxpy(a, x, y, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

    return partial(greta.Kernel(saxpy), BLOCK=BLOCK)


def main(device=("cuda", "rocm", "vulkan", "vulkan:software"), language=None):
    dev = greta.device(device)
    language = language or ("slang" if dev.kind == "vulkan" else "cuda")
    saxpy = {"slang": in_slang, "cuda": in_cuda, "triton": in_triton}[language]()

    n = 1000
    x, y = dev.tensor(np.arange(n), "float32"), dev.tensor(np.zeros(n), "float32")
    with dev.stream().capture() as graph:
        saxpy(2.0, x, y, n, grid=-(-n // BLOCK))
        greta.add(y, 1, out=y)
    for _ in range(3):
        graph.launch()
    print(f"sum {y.numpy().sum():.0f}, by {language} on {dev.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
