"""Choosing the drafts that decode rounds check. A guess decides only how much work a round does, never a token."""
