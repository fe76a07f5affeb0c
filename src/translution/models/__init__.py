"""Models built from one block, and their creation, resizing, saving and generation."""
