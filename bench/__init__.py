"""Benchmarks that run from the checkout. docs/performance.md lists their commands."""
