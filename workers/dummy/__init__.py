"""Random weights for `--load-format dummy`."""
