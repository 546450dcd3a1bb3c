"""`tf-actor selftest`: whether this machine keeps the promises, and a report to act on if it does not."""
