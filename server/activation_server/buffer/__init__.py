"""The shuffle: its index arithmetic, and the memory that carries it out."""
