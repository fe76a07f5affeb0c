"""Molecules and crystals, from XYZ files."""
