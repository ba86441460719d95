"""Converts a file into another: what `convert_file` and `restride convert` do."""
