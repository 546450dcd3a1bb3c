"""Finds all that would stop a server from starting, before anything large is downloaded."""
