"""The papers' models as scikit-learn estimators."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("hashindex.estimators needs scikit-learn: pip install 'hashindex[sklearn]'")

from hashindex.estimators.hashing import HashingClassifier, HashingRegressor
from hashindex.estimators.trees import NeuralDecisionTreeClassifier, NeuralTreeClassifier

__all__ = [
    "HashingClassifier",
    "HashingRegressor",
    "NeuralDecisionTreeClassifier",
    "NeuralTreeClassifier",
]
