"""Replaying traffic: one reader, one scaling and one report for `bench trace` and `simulate --trace`."""
