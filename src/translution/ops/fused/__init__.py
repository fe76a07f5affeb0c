"""What a training step does around its mixers: products, norms, the MLP and the loss."""
