"""Making a machine ready to serve: its model, devices and keys, and the checks before a start."""
