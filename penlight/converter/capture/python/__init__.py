"""Lets tracing follow Python that looks at the values in tensors."""
