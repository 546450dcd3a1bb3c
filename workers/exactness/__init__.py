"""Running the same rows in several ways, comparing their bits, and finding the kernel that changed one."""
