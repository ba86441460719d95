"""Finds, checks and draws the offsets of buffers."""
