"""Benchmarks that run from the checkout. docs/reference/performance.md lists their commands."""

import time

# Before torch is imported, which on a fresh machine takes a good part of a time limit.
STARTED_AT = time.monotonic()
