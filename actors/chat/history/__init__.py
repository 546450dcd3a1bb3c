"""Rewrites of a conversation's turns, for templates that cannot show them as clients send them."""
