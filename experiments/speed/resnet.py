"""A typical user-defined model: ResNet-8 with BatchNorm, in plain Flax."""

import functools

import flax.linen as nn
from jaxtyping import Array


class ResNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        conv = functools.partial(nn.Conv, use_bias=False, kernel_init=nn.initializers.he_normal())
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        x = nn.relu(norm()(conv(16, (3, 3))(x)))
        for features, stride in ((16, 1), (32, 2), (64, 2)):
            y = nn.relu(norm()(conv(features, (3, 3), stride, padding=1)(x)))
            y = norm()(conv(features, (3, 3))(y))
            x = nn.relu(y + (x if stride == 1 else norm()(conv(features, (1, 1), stride)(x))))
        output_init = nn.initializers.variance_scaling(2 * 0.1**2, "fan_in", "truncated_normal")
        return nn.Dense(self.num_classes, kernel_init=output_init)(x.mean(axis=(1, 2)))
