"""What is known of a model without torch: its config, its shape, its files and its split across ranks."""
