"""Options that several commands share."""

from typing import Annotated

from typer import Option

Device = Annotated[str, Option(help="auto, cpu, vulkan, vulkan:N or vulkan:software.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")]
