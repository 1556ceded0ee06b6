"""Two streams, events and a graph in greta. two_streams.cu is the same program in CUDA.

python examples/two_streams.py [DEVICE]
"""

import sys

import numpy as np

import greta

SIZE, STEPS = 4096, 5


def main(device="auto"):
    dev = greta.device(device)
    host = dev.tensor(np.arange(SIZE), "float32", memory="pinned")
    x = dev.empty(SIZE)
    first, second = dev.stream(), dev.stream()

    # One step is x = 2x + (x + 1), with a stream for each term.
    with first.capture() as step:
        second.wait(first.record())
        doubled = greta.mul(x, 2, stream=first)
        shifted = greta.add(x, 1, stream=second)
        first.wait(second.record())
        greta.add(doubled, shifted, out=x, stream=first)

    greta.copy(x, host, stream=first)
    start = first.record()
    for _ in range(STEPS):
        step.launch(first)
    end = first.record()
    greta.copy(host, x, stream=first)
    first.synchronize()

    result = host.numpy()
    print(f"first {result[0]:.0f}, last {result[-1]:.0f}\n{end - start:.3f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
