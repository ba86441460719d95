"""Logs a step's allocations, and serves them from an arena."""
