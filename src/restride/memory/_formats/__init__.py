"""The files that hold traces and plans."""
