"""Where the time goes in an MLP, run op by op and as a graph.

python examples/profile_mlp.py [DEVICE [TRACE]]
"""

import sys

import numpy as np

import greta

TOKENS, WIDTH, HIDDEN = 16, 256, 512


def main(device="auto", trace="trace.json"):
    dev, random = greta.device(device), np.random.default_rng(0)
    x = dev.tensor(random.normal(size=(TOKENS, WIDTH)), "float32")
    shapes = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    weights = [greta.Weight(random.normal(size=shape) / 16, dev, "bf16") for shape in shapes]

    def mlp():
        return greta.gated_mlp(greta.rms_norm(x), *weights, residual=x)

    with dev.stream().capture() as graph:
        mlp()
    with greta.profile() as profile:
        mlp()
        for _ in range(3):
            graph.launch()
    print(profile)
    profile.save(trace)


if __name__ == "__main__":
    main(*sys.argv[1:])
