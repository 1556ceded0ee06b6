"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from greta.config import DEVICE_NAMES

Device = Annotated[str, Option(help=f"One of {DEVICE_NAMES}.")]
Locked = Annotated[
    bool, Option("--locked", help="Refuse to start unless all is as greta.lock records it.")
]
NoGraphs = Annotated[
    bool, Option("--no-graphs", help="Launch kernels one by one, for a driver whose graphs fail.")
]
Numerics = Annotated[
    str, Option(help="invariant: the same bits on one device; portable: on every device.")
]
Profile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Time every kernel: print a table, and write a Perfetto trace."),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")]
ModelUnlessLocked = Annotated[
    str | None,
    Option(
        help="A GGUF file, a folder, or a name on the Hugging Face hub, as in name:Q4_K_M. By "
        "default SmolLM2-360M-Instruct, or with --locked the model of greta.lock."
    ),
]
Split = Annotated[
    str | None,
    Option(help="Put consecutive layers on several devices, such as rocm:all or cuda:0,cpu."),
]
Layers = Annotated[
    str | None,
    Option(help="How many each device of --split takes, such as 30,10; by default, what fits."),
]
ExpertsDevice = Annotated[
    str | None, Option(metavar="DEVICE", help="cpu: keep the experts in host memory.")
]
Speculate = Annotated[
    str,
    Option(
        help="Where drafts come from: auto, off, lookup, mtp, or a smaller model. No bit changes."
    ),
]
Receipt = Annotated[
    Path | None, Option(metavar="FILE", help="Record the answers, for `greta check --receipt`.")
]
Quantize = Annotated[str | None, Option(help="q8_0, q4_0 or fp8: shrink float weights on load.")]
CacheFormat = Annotated[str | None, Option(help="q8_0: halve the KV cache.")]
