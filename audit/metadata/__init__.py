"""Compare everything except the weights: config, vocabulary, tokenizer, chat template and files."""
