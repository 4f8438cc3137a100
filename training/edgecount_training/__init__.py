"""Training and scoring edgecount's models. Only `train` needs torch."""

from typing import TYPE_CHECKING

from edgecount.lazy import lazy_names

__all__ = ["evaluate", "train"]

if TYPE_CHECKING:
    from edgecount_training.evaluation import evaluate
    from edgecount_training.job import train
else:
    __getattr__ = lazy_names(__name__, {"evaluate": "evaluation", "train": "job"})
