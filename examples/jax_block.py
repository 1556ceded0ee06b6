"""An attention block under `jax.jit`, with greta's ops among JAX's own.

python examples/jax_block.py
"""

import jax
import jax.numpy as jnp

import greta.interop.jax as ops

BATCH, TOKENS, HEADS, DIM = 4, 32, 4, 32
WIDTH = HEADS * DIM


@jax.jit
def block(x, qkv, output):
    projected = ops.linear(ops.rms_norm(x), qkv).reshape(len(x), TOKENS, 3, HEADS, DIM)
    q, k, v = projected.transpose(2, 0, 3, 1, 4)
    mixed = ops.attention(q, k, v, causal=True)
    return x + ops.linear(mixed.swapaxes(1, 2).reshape(x.shape), output)


def main():
    shapes = [(BATCH, TOKENS, WIDTH), (3 * WIDTH, WIDTH), (WIDTH, WIDTH)]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    x, *weights = (
        jax.random.normal(key, shape) / 8 for key, shape in zip(keys, shapes, strict=True)
    )
    y = block(x, *weights)
    print(y.shape, "on", y.device)
    print("the same alone:", jnp.array_equal(y[:1], block(x[:1], *weights)))


if __name__ == "__main__":
    main()
