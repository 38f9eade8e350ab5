"""Read and write files that are not models, and the system calls behind the model writer."""
