"""Texts beside their translations."""
