"""Receipts: records of a run's tokens and logit hashes, which another run can replay and check."""
