"""Keeping pages of the KV cache in host memory and on the disk. Rank 0 says which, and when they go."""
