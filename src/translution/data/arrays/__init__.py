"""NumPy and IDX files, and the kinds of data that only they hold: sequences and point clouds."""
