"""What the layers share: the checks of a call, the cache, and their base classes."""
