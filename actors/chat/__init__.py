"""Conversations into prompts, and replies back into reasoning, content and tool calls.

A preparer takes a `request` through one of the `templates`, and rank 0 reads the reply in a `transcript`. Both ask
`formats` for what differs between models. The other folders hold what the formats share.
"""
