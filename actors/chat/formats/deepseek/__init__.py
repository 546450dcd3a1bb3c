"""The format of DeepSeek-V4 and V4.1, whose calls are in DSML."""
