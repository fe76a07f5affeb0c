"""The failure of a back end that another back end can make up for."""


class KernelError(RuntimeError):
    """A kernel did not compile, or does not fit the device. The inputs are untouched."""
