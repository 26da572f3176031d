"""The entry point that the scripts in repro folders import by this name."""
