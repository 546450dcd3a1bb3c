"""What the engine is doing, for `/metrics` and `/dashboard`."""
