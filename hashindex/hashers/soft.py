"""The settings of the models that are trained through soft region probabilities."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from hashindex.hashers import checks
from hashindex.hashers.base import Hasher


@dataclass(eq=False)
class SoftHasher(Hasher):
    """What `HNN`, `Autoencoder` and `NDT` share. None means a value chosen from the data."""

    most_bits: ClassVar[int] = 16

    bits: int | None = None
    _: KW_ONLY
    criterion: str = "entropy"
    """The loss on labels: "entropy", "gini", or "variance", which takes them as real targets."""
    weighted: bool = True
    """Whether a region's loss counts in proportion to its probability."""
    class_weight: Any = None
    """A weight by label, or "balanced" for weights that make the classes equal."""
    balance: float | None = None
    """The weight of the pull towards equal regions: 0.1 without labels, 0 with."""
    variance_weight: float = 1.0
    """The weight of the within-region variance, where only some rows have labels."""
    variance_dims: int = 32
    """How many leading principal directions that variance is measured along."""
    weight_decay: float = 0.0
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        if self.bits is not None:
            checks.whole("bits", self.bits, 1, self.most_bits)
        checks.one_of("criterion", self.criterion, "entropy", "gini", "variance")
        checks.whole("variance_dims", self.variance_dims, 1)
        checks.positive(steps=self.steps, batch_size=self.batch_size)
        checks.not_negative(
            balance=self.balance,
            variance_weight=self.variance_weight,
            weight_decay=self.weight_decay,
            learning_rate=self.learning_rate,
        )
        if isinstance(self.class_weight, str):
            checks.one_of("class_weight", self.class_weight, "balanced")
        elif self.class_weight is not None:
            self.class_weight = dict(self.class_weight)
            for weight in self.class_weight.values():
                checks.not_negative(class_weight=weight)

    @abstractmethod
    def probabilities(
        self, vectors: np.ndarray, codes: np.ndarray, temperature: float = 1
    ) -> np.ndarray:
        """Each vector's probability of these regions, which are shaped as `probe` gives them.

        Every logit is divided by `temperature` first.
        """

    def class_weights(self, classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The weight of each of these classes, which have these numbers of rows."""
        if self.class_weight == "balanced":
            return counts.mean() / counts
        return np.array([(self.class_weight or {}).get(c, 1) for c in classes.tolist()], float)

    def _prepare(self, vectors: Any, labels: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Check the settings and the data, and choose `bits` if it is not set."""
        self.__post_init__()
        rows = checks.as_rows(vectors)
        bits = checks.default_bits(len(rows), 10)
        if labels is not None and self.criterion == "variance":
            labels = checks.as_targets(labels, len(rows))
        elif (labels := checks.as_labels(labels, len(rows))) is not None:
            # With only as many regions as classes, two classes often end up sharing one.
            classes = len(np.unique(labels[labels >= 0]))
            bits = min(12, (classes - 1).bit_length() + 2)
        self.bits = self.bits or bits
        return rows, labels
