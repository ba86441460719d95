"""What a block is read from or written to. `store.py` has the interface."""
