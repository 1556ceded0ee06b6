"""Receipts: what a run leaves behind, so that another can be held to its bits."""
