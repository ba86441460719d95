"""Every copy: `describe` checks it, `plan` chooses its steps, and `run` performs them."""
