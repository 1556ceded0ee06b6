"""greta inside other libraries. Only `greta.interop.torch` and `greta.interop.jax` import them."""
