"""Files and stores: each is a source or a sink of blocks for the one loop in `loop.py`."""
