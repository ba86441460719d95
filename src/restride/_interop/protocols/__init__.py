"""A file for each exchange protocol, in both directions."""
