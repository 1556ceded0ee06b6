"""What the machine has, and which device to use."""

from greta.hardware.selection import select, select_with_fallback

__all__ = ["select", "select_with_fallback"]
