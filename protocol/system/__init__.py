"""Processes, sockets and machines, for the actors and the workers alike."""
