"""What each runtime takes, and how a file is checked on it. Nothing here imports torch."""
