"""Reads other libraries' arrays, and wraps memory as theirs."""
