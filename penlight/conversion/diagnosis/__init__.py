"""Finds the op at fault when a conversion fails, and writes the folder that reproduces the failure."""
