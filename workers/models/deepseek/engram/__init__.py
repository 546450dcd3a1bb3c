"""DeepSeek-V4.1's n-gram tables, which stay on the disk and are read by row."""
