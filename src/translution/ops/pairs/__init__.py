"""The products of pairs of tokens with their rows of a table, on each backend."""
