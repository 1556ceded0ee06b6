"""greta inside other libraries. Only the `torch` and `jax` modules here import those libraries."""
