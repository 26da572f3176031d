"""From a Hugging Face model to a folder that does its whole task. docs/folders.md describes them."""
