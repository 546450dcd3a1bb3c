"""The state that sequences keep on the workers, and the prefix cache. Each kind of state has a file."""
