"""Compare a network's results and gradients between the copies of a framework."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.frameworks.copies import Copy, print_agreement

# Relative to the norm. A point that rounds into the next cell affects whole receptive fields.
MAX_RESULT_ERROR, MAX_GRADIENT_ERROR = 0.003, 0.01

State = dict[str, np.ndarray]


def run_network(module: nn.Module, state: State | None, forward: Callable[[], Tensor]) -> Any:
    """Load any `state`, strictly. Return the state, and the result with the weights' gradients."""
    if state is not None:
        module.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
    state = {key: value.numpy().copy() for key, value in module.state_dict().items()}
    result = forward()
    grad_output = torch.rand(result.shape, generator=torch.Generator().manual_seed(0))
    weights = [p for _, p in sorted(module.named_parameters()) if p.requires_grad and p.ndim > 1]
    gradients = torch.autograd.grad(result, weights, grad_output)
    return state, [tensor.detach().numpy() for tensor in (result, *gradients)]


def compare_networks(
    title: str, copies: Sequence[Copy], function: Callable[..., Any], *rest: Any
) -> None:
    """`function(state, *rest)` calls `run_network`. Every copy gets the first one's weights."""
    state, expected = copies[0](function, None, *rest)
    for copy in copies[1:]:
        pairs = zip(copy(function, state, *rest)[1], expected, strict=True)
        errors = [
            np.linalg.norm(actual - reference) / np.linalg.norm(reference)
            for actual, reference in pairs
        ]
        summary = f"{title}, {copy.name}: relative error {errors[0]:.0e}"
        summary += f", of the gradients {np.max(errors[1:]):.0e}"
        if not (errors[0] < MAX_RESULT_ERROR and np.max(errors) < MAX_GRADIENT_ERROR):
            raise AssertionError(summary)
        print_agreement(summary)
