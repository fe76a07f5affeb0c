"""The layers, and the registry that names them and their rivals."""
