"""Kernel families: their sources, and a table of the intents that each kernel serves."""
