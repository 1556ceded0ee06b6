"""The kernels themselves. Only the compiler's processes import these modules.

Upper-case parameters are compile-time constants, and so is any argument that is None. Offsets into
tensors have 64 bits.
"""
