"""Turns clients' JSON schemas into those that llguidance can enforce."""
