"""Figures, tables and measurements for people to read."""
