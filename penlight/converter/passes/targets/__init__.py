"""The rules that fit a graph to one runtime."""
