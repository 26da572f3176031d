"""Plumbing that knows nothing of models: files, child processes, logs, progress and size formulas."""
