"""`make test-gpu`. docs/development.md describes it."""
