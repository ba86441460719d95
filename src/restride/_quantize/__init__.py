"""Quantised arrays: their schemes, their parts, and the work on NumPy arrays."""
