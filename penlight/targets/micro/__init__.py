"""TFLite Micro: what it can run, files that fit it, and those files as C. Nothing here imports torch."""
