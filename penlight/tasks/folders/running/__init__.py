"""What tasks share as they run, without torch or transformers."""
