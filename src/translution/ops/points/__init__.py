"""Attention between points in space: their pairs, the basis over offsets, the sums, and the definition."""
