"""Bridges to models made elsewhere."""
