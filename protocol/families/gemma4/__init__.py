"""Gemma 4, whose windowed and global layers have different heads."""
