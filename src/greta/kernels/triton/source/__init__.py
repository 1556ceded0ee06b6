"""The kernels themselves. Only the compiler's processes import these modules.

Parameters in capitals are compiled in, and so is a None. Offsets into tensors have 64 bits.
"""
