"""The prefix cache beyond the device: what host memory and the disk hold, what is saved, and what comes back."""
