"""Timing, baselines and result records."""
