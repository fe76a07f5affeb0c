"""From users' files to batches. Start at `pipeline`; each kind of data has a folder, and `kind` is what they share."""
