"""Traces each path through a model, and joins the paths into one graph with branches, loops and state."""
