"""Choosing a width and depth from data and a latency budget."""
