"""Linear probes on hidden states, fitted in closed form by ridge regression."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finecut.formats.quantization.encoding import Floats

FOLD_COUNT = 5
_PENALTIES = (0.03, 0.3, 3.0)
"""Multiples of the hidden size, for standardized states. Cross-validation selects one."""


@dataclass(frozen=True, eq=False)
class LinearProbe:
    weights: Floats
    threshold: float

    def predict(self, hidden_state: Floats) -> bool:
        return float(hidden_state @ self.weights) > self.threshold


def fit_linear_probe(
    hidden_states: Floats, labels: NDArray[np.bool_], groups: NDArray[np.intp]
) -> tuple[LinearProbe, NDArray[np.bool_]]:
    """Return a linear probe, and the out-of-fold prediction for each example.

    The examples of one group, such as a completion, are held out together. The probe is the mean of
    the folds' solutions, so a threshold that is selected on out-of-fold scores matches its scale.
    """
    hidden_size = hidden_states.shape[1]
    if labels.all():
        return LinearProbe(np.zeros(hidden_size, np.float32), -1.0), labels
    mean, std = hidden_states.mean(axis=0), hidden_states.std(axis=0)
    std += 1e-3 * std.mean() or 1.0
    inputs, targets = (hidden_states - mean) / std, np.where(labels, 1.0, -1.0)
    folds = _assign_folds(labels, groups)
    scores = np.empty((len(_PENALTIES), len(labels)))
    weights, biases = np.zeros((len(_PENALTIES), hidden_size)), np.zeros(len(_PENALTIES))
    for fold in range(FOLD_COUNT):
        held_out = folds == fold
        fold_weights, fold_biases = _solve_ridge(inputs[~held_out], targets[~held_out])
        scores[:, held_out] = fold_weights @ inputs[held_out].T + fold_biases[:, None]
        weights += fold_weights / FOLD_COUNT
        biases += fold_biases / FOLD_COUNT
    best = np.square(scores - targets).mean(axis=1).argmin()
    threshold = find_best_threshold(scores[best], labels)
    # Undo the standardization, so that the probe applies to raw hidden states.
    raw_weights = (weights[best] / std).astype(np.float32)
    raw_threshold = float(threshold - biases[best] + raw_weights @ mean)
    return LinearProbe(raw_weights, raw_threshold), scores[best] > threshold


def find_best_threshold(scores: NDArray[np.float64], labels: NDArray[np.bool_]) -> float:
    """Return the threshold with the highest F1, midway between the two adjacent scores."""
    order = np.argsort(-scores, kind="stable")
    descending = np.append(scores[order], scores.min() - 2)
    f1 = labels[order].cumsum() / (np.arange(1, len(order) + 1) + labels.sum())
    # No threshold separates equal scores.
    index = np.where(descending[:-1] > descending[1:], f1, -1).argmax()
    return float(descending[index : index + 2].mean())


def _assign_folds(labels: NDArray[np.bool_], groups: NDArray[np.intp]) -> NDArray[np.intp]:
    """Assign groups round-robin by mean label, so that each fold contains the rare label."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(np.bincount(group_indices, labels) / group_sizes, kind="stable")
    return np.argsort(order)[group_indices] % FOLD_COUNT


def _solve_ridge(
    inputs: Floats, targets: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the weights and bias for each penalty, using the smaller of the two Gram matrices."""
    input_mean, target_mean = inputs.mean(axis=0), targets.mean()
    inputs, targets = inputs - input_mean, targets - target_mean
    example_count, hidden_size = inputs.shape
    use_dual = example_count < hidden_size
    gram, rhs = (inputs @ inputs.T, targets) if use_dual else (inputs.T @ inputs, targets @ inputs)
    ridge = hidden_size * np.eye(len(gram))
    weights = np.array([np.linalg.solve(gram + penalty * ridge, rhs) for penalty in _PENALTIES])
    weights = weights @ inputs if use_dual else weights
    return weights, target_mean - weights @ input_mean
