"""Counts of a classifier's labels against its predictions."""

import numpy as np

from smhook.values.statistics import Array

#: With more classes than this, as with tokens, uneven counts are the rule.
MOST_CLASSES = 32


def confusion_matrix(
    labels: Array, scores: Array, most_classes: int = MOST_CLASSES
) -> Array | None:
    """Counts by label, then predicted class; None if this does not look like classification.

    `labels` are class numbers or one-hot rows. `scores` have a row per example: a score per
    class, one probability or logit, or the predicted class's number.
    """
    if not labels.size or not scores.size or not labels.ndim or labels.shape[0] != len(scores):
        return None
    labels = labels.reshape(len(labels), -1).astype(np.float64)
    scores = scores.reshape(len(scores), -1).astype(np.float64)
    if not np.isfinite(scores).all() or (labels != np.round(labels)).any():
        return None
    if labels.shape[1] == 1:
        actual = labels[:, 0]
    elif labels.shape == scores.shape and (np.abs(labels).sum(axis=1) == 1).all():
        actual = labels.argmax(axis=1)
    else:
        return None
    if scores.shape[1] > 1:
        count, predicted = scores.shape[1], scores.argmax(axis=1)
    elif (scores == np.round(scores)).all() and scores.min() >= 0:
        count, predicted = int(max(scores.max(), actual.max(), 1)) + 1, scores[:, 0]
    else:
        is_probability = scores.min() >= 0 and scores.max() <= 1
        count, predicted = 2, scores[:, 0] > (0.5 if is_probability else 0)
    if count > most_classes or actual.max() >= count:
        return None
    kept = actual >= 0  # a negative label is one that the loss ignores
    cells = actual[kept].astype(np.int64) * count + predicted[kept].astype(np.int64)
    return np.bincount(cells, minlength=count * count).reshape(count, count)
