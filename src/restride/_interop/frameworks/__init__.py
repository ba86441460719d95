"""An adapter for each library. `adapter.py` has the interface, and `registry.py` the list."""
