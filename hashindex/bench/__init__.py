"""Measure indexes against each other at equal recall. docs/bench.md gives the method."""
