"""NumPy kernels that exist only because MLX is slow on a Linux CPU."""
