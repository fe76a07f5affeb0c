"""Token mixers: one family a file, one interface, one registry."""
