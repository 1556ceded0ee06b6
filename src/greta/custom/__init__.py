"""Kernels that users write, in Triton, CUDA C or Slang."""

from greta.custom.kernel import Kernel

__all__ = ["Kernel"]
