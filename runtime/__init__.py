"""Run a model on MLX or llama.cpp: prompts, hidden states, sampling and the decoding loop.

It imports only `formats`.
"""

__all__ = ["decoding", "generation", "prompts", "ranks", "sampling"]
