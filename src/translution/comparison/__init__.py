"""Training several mixers alike, and reporting how they differ."""
