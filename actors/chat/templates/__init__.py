"""Runs a checkpoint's Jinja chat template, and finds out what it accepts."""
