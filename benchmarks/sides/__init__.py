"""Those who do the work: greta, its peers, and the memory's own limit."""
