"""Optimizers that `torch.optim` does not provide. `step` takes a closure that recomputes the gradients."""

from collections.abc import Callable, Iterable

import torch


class Lion(torch.optim.Optimizer):
    """Lion with betas (0.9, 0.99). `beta=0` gives signSGD."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float, beta: float = 0.9) -> None:
        super().__init__(parameters, {"lr": lr, "beta": beta})

    def step(self, closure: Callable[[], None]) -> None:
        closure()
        (group,) = self.param_groups
        for parameter in group["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter.data -= group["lr"] * parameter.grad.lerp(momentum, group["beta"]).sign()
            momentum.lerp_(parameter.grad, 0.01)


class SharpnessAwareSgd(torch.optim.Optimizer):
    """SAM: descends along the gradient at a point that is displaced by `radius` in the ascent direction."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float, radius: float = 0.05) -> None:
        super().__init__(parameters, {"lr": lr, "radius": radius})

    def step(self, closure: Callable[[], None]) -> None:
        closure()
        (group,) = self.param_groups
        gradients = [parameter.grad for parameter in group["params"]]
        scale = group["radius"] / (torch.nn.utils.get_total_norm(gradients) + 1e-12)
        displacements = [scale * gradient for gradient in gradients]
        for parameter, displacement in zip(group["params"], displacements, strict=True):
            parameter.data += displacement
        closure()
        for parameter, displacement in zip(group["params"], displacements, strict=True):
            parameter.data -= displacement + group["lr"] * parameter.grad
