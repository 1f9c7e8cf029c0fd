"""The two papers' experiments, run on this package's models. docs/papers.md has the results."""
