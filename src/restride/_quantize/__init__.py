"""Quantised arrays: their schemes, their parts, and the work on the host and on devices."""
