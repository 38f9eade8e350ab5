"""The safetensors container: one file, a model directory, and the role of each file in it."""
