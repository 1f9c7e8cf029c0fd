"""Recipes for the benchmark data. Run `python -m datasets`; this folder is never installed."""
