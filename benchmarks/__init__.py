"""Comparisons with other libraries. Run `python -m benchmarks.compare`; never installed."""
