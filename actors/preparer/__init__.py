"""The process that parses, templates, tokenises and hashes requests, away from rank 0's event loop."""
