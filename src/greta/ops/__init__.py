"""L1 and L2: the public ops, the planner, and the operands that they pack."""
