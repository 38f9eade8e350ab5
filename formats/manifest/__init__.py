"""The manifest that records a model's edits: its schema, hashes, samples and model card."""
