"""The format of Gemma 4: a channel for thoughts, and calls with bare keys and a token for quotes."""
