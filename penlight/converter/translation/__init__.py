"""From an ATen graph to a kernel graph."""
