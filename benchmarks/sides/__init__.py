"""The sides of a comparison: greta, its peers, and the memory bandwidth as a bound."""
