"""Attention with a matrix for each offset: its definition, and the paths that compute it faster."""
