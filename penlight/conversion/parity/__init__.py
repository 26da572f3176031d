"""Compares a converted model with eager PyTorch."""
