"""The failure of a backend that another backend can make up for."""


class KernelError(RuntimeError):
    """A kernel did not compile, or does not fit the device. The inputs are untouched."""
