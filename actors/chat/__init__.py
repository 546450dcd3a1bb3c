"""Conversations into prompts, and replies back into reasoning, content and tool calls."""
