"""Gemma 4, which normalises the result of each block as well as its input."""
