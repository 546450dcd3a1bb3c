"""Learned drafters, which guess a round's drafts on the workers."""
