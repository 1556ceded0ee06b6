"""Finding and launching a C++ kernel."""

import ctypes
import os

from greta.compilers.programs import program
from greta.drivers.cpu import kernels_path
from greta.drivers.protocol import Binary
from greta.errors import DeviceUnavailable
from greta.intents.base import Summing
from greta.kernels.cpu import header
from greta.kernels.fields import Struct
from greta.kernels.table import Encoder

# The outputs per panel and the rows per matmul task, as in product.h.
PANEL = 32
TILE_ROWS = 96


def launch(
    work: Encoder, name: str, tasks: int, struct: Struct, flops: int = 0, nbytes: int = 0
) -> None:
    def binary() -> Binary:
        path, symbol = kernels_path(work.info.target), f"greta_{name}"
        found = getattr(ctypes.CDLL(str(path)), f"{symbol}_signature", None)
        if found is None or found() % 2**32 != header.signature(type(struct)):
            raise DeviceUnavailable(
                f"{path} has no kernel {name} that takes these {type(struct).__name__} arguments, "
                "so it was built from other sources; run `pip install .` in the checkout again"
            )
        return Binary(symbol, os.fsencode(path))

    identity: tuple[object, ...] = (name, type(struct))
    work.launch(program(work.device, identity, binary), tasks, struct.packed(), flops, nbytes)


def named(intent: Summing, kernel: str) -> str:
    return f"portable_{kernel}" if intent.numerics == "portable" else kernel
