"""The registers of the waves that run together."""

import numpy as np

LANES = 64
VCC, M0, EXEC = 106, 124, 126  # their numbers among the scalar registers
POISON = 0xFFFFFFFF  # a NaN, and a wild address


class Waves:
    """Every value has an axis of waves and one of lanes, whose length is 1 for a scalar."""

    def __init__(self, count, code, memory, lds, scratch):
        self.count = count
        self.memory, self.lds, self.scratch = memory, lds, scratch
        registers = np.full((code.registers, count, LANES), POISON, np.uint32)
        self.files = dict(zip("va", np.split(registers, [code.first_accumulator]), strict=True))
        self.s = np.full((count, 128), POISON, np.uint32)
        self.pairs = self.s.view(np.uint64)
        self.scc = np.zeros((count, 1), bool)
        # Where results are written: True for everywhere, which NumPy does faster, or an array.
        self.running = self.active = True

    def select(self, running):
        """Only these waves execute what follows."""
        running = True if running.all() else running[:, None]
        if running is not True or self.running is not True:
            self.running = running
            self.follow_exec()

    def follow_exec(self):
        active = self.mask(EXEC) & self.running
        self.active = True if active.all() else active

    def mask(self, register):
        """A pair of scalar registers, as a bit for each lane."""
        pair = self.s[:, register : register + 2].view(np.uint8)
        return np.unpackbits(pair, axis=1, bitorder="little").view(bool)

    def spread(self, value):
        shape = (self.count, LANES)
        return value if np.shape(value) == shape else np.broadcast_to(value, shape)
