"""The sigmoid focal loss of `mmcv._ext`, which the anchor heads call when they train on a GPU.

With p the probability of the correct decision for a class, the loss is -a (1 - p)^gamma log p,
where a is `alpha` for the target class and 1 - `alpha` for the others.
"""

import torch
from torch import Tensor

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


def fill_loss(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """Write the loss of [N,C] logits. A `target` of C is background."""
    _, factors, correct, incorrect = _compute_terms(input, target, weight, alpha)
    output.copy_(-factors * incorrect**gamma * correct.clamp_min(_MIN_PROBABILITY).log())


def fill_gradient(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Write the derivative of each element of the loss by its logit."""
    is_target, factors, correct, incorrect = _compute_terms(input, target, weight, alpha)
    slopes = gamma * correct * correct.clamp_min(_MIN_PROBABILITY).log() - incorrect
    grad_input.copy_(torch.where(is_target, factors, -factors) * incorrect**gamma * slopes)


def _compute_terms(
    logits: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, ...]:
    """Whether each class is the target, its factor a times the target's weight, p and 1 - p."""
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    factors = torch.where(is_target, alpha, 1 - alpha)
    if weight.numel():
        factors = factors * weight[target, None]
    positive = logits.detach().to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
    negative = 1 - positive
    correct = torch.where(is_target, positive, negative)
    return is_target, factors, correct, torch.where(is_target, negative, positive)


MEMBERS: dict[str, object] = {
    "sigmoid_focal_loss_backward": fill_gradient,
    "sigmoid_focal_loss_forward": fill_loss,
}
