"""The depthwise sum over a window of offsets: its definition, and its kernels."""
