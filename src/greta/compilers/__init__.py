"""Source to binary, and the cache on disk."""
