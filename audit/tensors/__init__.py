"""Compare the weights of two models: exactly, or against the expected quantization error.

Rows and columns are in the canonical order of `TensorSlice`, unless a function says raw order.
"""
