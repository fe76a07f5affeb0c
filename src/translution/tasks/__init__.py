"""What a model learns from its examples: each task's targets, loss, metrics and predictions."""
