"""The engine for safetensors models, on mlx-lm's networks, with hooks and gradients."""
