"""What makes a step of `train` faster than one of the same model elsewhere."""
