"""The kernel graph: its values, sizes, types and constants, and the builder."""
