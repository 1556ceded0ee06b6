"""Benchmarks of greta against other libraries (its peers), in one run on one device."""
