"""What a run stores, and how the runs of earlier releases are read."""
