"""Decode and encode quantized weights: ggml's block types, MLX's groups and FP8."""
