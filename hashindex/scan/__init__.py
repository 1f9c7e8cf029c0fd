"""Searching: vector operations, the kernels built on them, and the two scanners."""
