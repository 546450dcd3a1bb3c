"""How fast the kernels are on this device: beside PyTorch's, and against the bandwidth of its memory."""
