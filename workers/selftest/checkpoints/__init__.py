"""Small random checkpoints of every family and stored format."""
