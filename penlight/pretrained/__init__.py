"""What every task on a Hugging Face model shares: loading, a fixed-length cache, the exported folder, its runner."""
