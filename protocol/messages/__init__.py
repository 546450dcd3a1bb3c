"""What one process tells another, grouped by recipient."""
