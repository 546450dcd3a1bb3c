"""DeepSeek-V4 and V4.1. docs/deepseek.md explains their parts and the terms used here."""
