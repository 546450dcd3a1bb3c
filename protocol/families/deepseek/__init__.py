"""DeepSeek-V4 and V4.1."""
