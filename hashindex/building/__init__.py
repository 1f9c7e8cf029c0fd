"""From vectors to buckets, one module a stage. `pipeline` runs them in order."""
