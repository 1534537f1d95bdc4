"""Fold a batch norm into the linear layer before it, and differentiate that fold, in float64.

The Triton module of this name describes the arrays. `einsum` calls no BLAS library.
"""

from typing import Any

import numpy as np

from gpu_prep.core.pillar_specs import BatchSums, LayerParameters


def _to_double(array: np.ndarray | None, default: float = 0.0) -> Any:
    return np.float64(default) if array is None else array.astype(np.float64)


def _multiply_moments(weight: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """[C, D + 1]: each channel's sum of its pre-activation times the inputs, and times 1."""
    return np.einsum("ci,ij->cj", weight, moments[:-1].reshape(weight.shape[1], -1))


@np.errstate(all="ignore")
def fold_norm(
    parameters: LayerParameters,
    running: tuple[Any, Any],
    moments: np.ndarray | None,
    eps: float,
    folded: np.ndarray,
    statistics: np.ndarray | None,
) -> None:
    """Fill `folded` [D + 1, C] and `statistics`, from `moments` or a `running` mean and variance.

    With neither of those, there is no norm.
    """
    weight, bias = _to_double(parameters.weight), _to_double(parameters.bias)
    if moments is not None:
        count, sums = moments[-1], _multiply_moments(weight, moments) / max(moments[-1], 1)
        mean = sums[:, -1]
        variance = np.maximum((sums[:, :-1] * weight).sum(1) - mean * mean, 0)
    elif running[0] is not None:
        count, mean, variance = 0, _to_double(running[0]) - bias, _to_double(running[1])
    else:
        folded[:-1], folded[-1] = weight.T, bias
        return
    scale = _to_double(parameters.gamma, 1) / np.sqrt(variance + eps)
    folded[:-1], folded[-1] = weight.T * scale, _to_double(parameters.beta) - mean * scale
    if statistics is not None:
        statistics[:2], statistics[2], statistics[3] = (mean, variance), count, mean + bias


@np.errstate(all="ignore")
def update_running_statistics(
    mean: np.ndarray,
    variance: np.ndarray,
    batch_count: np.ndarray | None,
    statistics: np.ndarray,
    momentum: float | None,
    biased: bool,
) -> None:
    """As a batch norm does. A batch too small to have a variance only increments `batch_count`."""
    count, rate = statistics[2, 0], momentum or 0.0
    if batch_count is not None:
        batch_count += 1
        rate = 1 / float(batch_count) if momentum is None else momentum
    if count > (0 if biased else 1):
        batch_variance = statistics[1] if biased else statistics[1] * count / (count - 1)
        for running, value in ((mean, statistics[3]), (variance, batch_variance)):
            previous = _to_double(running)
            running[:] = previous + rate * (value - previous)


@np.errstate(all="ignore")
def differentiate_fold(
    parameters: LayerParameters,
    statistics: np.ndarray | None,
    eps: float,
    products: np.ndarray,
    batch: BatchSums | None,
    gradients: LayerParameters,
    input_weight: np.ndarray | None,
    correction: np.ndarray | None,
) -> None:
    """Fill `gradients`, the folded `input_weight` [C,D], and `correction` [D + 1, D]."""
    weight, gradient, grad_gamma = _to_double(parameters.weight), products, None
    scale = np.ones(len(weight))

    def compute_scale_gradient(sums: np.ndarray) -> np.ndarray:
        return (sums[:, :-1] * weight).sum(1) - mean * sums[:, -1]

    if statistics is not None:
        mean, variance = statistics[0], statistics[1] + eps
        scale = _to_double(parameters.gamma, 1) / np.sqrt(variance)
        gradient = products * scale[:, None]
        grad_gamma = compute_scale_gradient(products) / np.sqrt(variance)
        if batch is not None:
            count, size = batch.moments[-1], weight.shape[1]
            factor = -scale / (max(statistics[2, 0], 1) * (max(count, 1) if batch.averaged else 1))
            slope = compute_scale_gradient(batch.products) * factor / variance
            offset = factor * batch.products[:, -1] - mean * slope
            gradient += offset[:, None] * np.append(batch.moments[size :: size + 1], count)
            gradient += slope[:, None] * _multiply_moments(weight, batch.moments)
            if correction is not None:
                factors = np.column_stack([weight * slope[:, None], offset])
                correction[:] = np.einsum("ci,cj->ij", factors, weight)
    if input_weight is not None:
        input_weight[:] = weight * scale[:, None]
    values = gradient[:, :-1], gradient[:, -1], grad_gamma, products[:, -1]
    for target, value in zip(gradients, values, strict=True):
        if target is not None:
            target[:] = value
