"""The unit in which device memory is kept alive."""

from dataclasses import dataclass

from greta.drivers.commands import Allocation


@dataclass(eq=False)
class Block:
    """An allocation in use. It returns to the pool when the last reference to it is gone.

    A Memory holds one, and so does every graph and unfinished submission that touches it.
    """

    allocation: Allocation
    owner: object = None  # for imported memory: the object that keeps it alive
    read_only: bool = False

    def overlaps(self, other: "Block") -> bool:
        a, b = self.allocation, other.allocation
        return a.address < b.address + b.size and b.address < a.address + a.size
