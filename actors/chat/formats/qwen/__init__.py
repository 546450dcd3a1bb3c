"""The format of Qwen3-Coder and Qwen3.5, whose calls are XML with a tag for each argument."""
