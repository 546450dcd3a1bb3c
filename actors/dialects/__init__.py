"""One pair of modules per API: its requests, read in a preparer, and its replies, written in rank 0."""
