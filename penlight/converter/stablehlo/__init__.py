"""Kernel graphs as StableHLO, portable or for the TFLite converter, and StableHLO as kernel graphs."""
