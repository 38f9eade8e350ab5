"""Turn prompts into token ids: tokenizers, and chat templates rendered in a sandbox."""
