"""A model's vocabulary, as its files declare it. `runtime.tokenization` tokenizes text."""
