"""Qwen3.5's family."""
