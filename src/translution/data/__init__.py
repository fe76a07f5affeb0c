"""Users' images, volumes and text, recognised from a path and served as batches. Start at `loading`."""
