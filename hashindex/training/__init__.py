"""Models and losses in torch: the only part of the package that imports it."""
