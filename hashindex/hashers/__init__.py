"""Bucket functions. Each is evaluated without torch; only `fit` imports it."""

from hashindex.hashers.base import Hasher
from hashindex.hashers.hnn import HNN, Autoencoder
from hashindex.hashers.lsh import LSH

__all__ = ["HNN", "LSH", "Autoencoder", "Hasher"]
