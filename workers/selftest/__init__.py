"""What `tf-actor selftest` runs on a device. The tests share its checkpoints and its checks."""
