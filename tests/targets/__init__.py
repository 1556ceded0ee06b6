"""The checks of GPUs that we do not have, which `make test-targets` runs."""
