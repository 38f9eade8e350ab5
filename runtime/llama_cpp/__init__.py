"""The engine for GGUF files, on llama.cpp. It needs the `llama` extra."""
