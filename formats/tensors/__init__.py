"""Memory-mapped arrays, the tensors built from them, scalar dtypes and index ranges."""
