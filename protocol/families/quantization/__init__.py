"""A config's `quantization_config`, as each quantiser writes it."""
