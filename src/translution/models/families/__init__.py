"""The families of models, and the parts that only some of them have."""
