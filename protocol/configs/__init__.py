"""Reading a checkpoint's config.json into a `ModelSpec`. What cannot be honoured is refused by name."""
