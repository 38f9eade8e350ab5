"""The GGUF container: its header, metadata values, split files and control vectors."""
