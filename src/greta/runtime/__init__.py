"""L0: devices, memory, tensors, streams, events and graphs, with CUDA's semantics.

Underscored members of these classes are shared inside greta and hidden from its users.
"""
