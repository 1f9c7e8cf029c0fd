"""Bucket functions. Each is evaluated without torch; only `fit` imports it."""

from hashindex.hashers.base import Hasher
from hashindex.hashers.hnn import HNN, Autoencoder
from hashindex.hashers.lsh import LSH
from hashindex.hashers.ndt import NDT
from hashindex.hashers.tree import Tree

__all__ = ["HNN", "LSH", "NDT", "Autoencoder", "Hasher", "Tree"]
