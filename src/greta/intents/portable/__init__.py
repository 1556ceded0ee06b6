"""The portable arithmetic in NumPy. It is slow, and defines the bits that every device gives."""
