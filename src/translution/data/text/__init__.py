"""Running text and token files, for a language model or for filling in masked spans."""
