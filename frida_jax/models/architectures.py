"""The built-in models, as plain Flax Linen modules."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from frida_jax.core.errors import InputError
from frida_jax.core.options import option


def _make_he_initializer(gain: float) -> nn.initializers.Initializer:
    initializer = nn.initializers.variance_scaling(2 * gain**2, "fan_in", "truncated_normal")
    # Linen traces each initializer in every forward pass, to check the shapes. `jit` caches those traces.
    return jax.jit(initializer, static_argnums=(1, 2), inline=True)


Conv = functools.partial(nn.Conv, kernel_init=_make_he_initializer(1))
Dense = functools.partial(nn.Dense, kernel_init=_make_he_initializer(1))
# A tenth of He's scale, so that training starts from nearly uniform predictions.
Output = functools.partial(nn.Dense, kernel_init=_make_he_initializer(0.1))


class MLP(nn.Module):
    """Dense layers on the flattened input.

    Attributes:
        num_classes: The number of labels.
    """

    num_classes: int
    hidden: tuple[int, ...] = option((128,), "width of each hidden layer", at_least=1, longest=100)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Return the logits.

        Args:
            x: A batch of samples of any shape.
        """
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(Dense(width)(x))
        return Output(self.num_classes)(x)


class SignalCNN(nn.Module):
    """Two 1-D convolutions and a dense layer, for signals of shape (channels, time).

    Attributes:
        num_classes: The number of labels.
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Return the logits.

        Args:
            x: Signals of shape (batch, channels, time >= 8).
        """
        _validate_signals(x, min_length=8)
        x = jnp.swapaxes(x, 1, 2)
        x = nn.max_pool(nn.relu(Conv(16, (3,))(x)), (2,), (2,))
        x = nn.max_pool(nn.relu(Conv(32, (3,))(x)), (2,), (2,))
        x = nn.relu(Dense(64)(x.reshape(len(x), -1)))
        return Output(self.num_classes)(x)


class WirelessCNN(nn.Module):
    """The CNN of the free-rider game: 32 filters of 1×3 along I and along Q, then a dense layer of 32.

    Attributes:
        num_classes: The number of labels.
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        """Return the logits.

        Args:
            x: Signals of shape (batch, channels, time >= 3).
            train: Whether dropout is on.
        """
        _validate_signals(x, min_length=3)
        x = nn.relu(Conv(32, (1, 3), padding="VALID")(x[..., None]))
        x = nn.relu(Dense(32)(x.reshape(len(x), -1)))
        return Output(self.num_classes)(nn.Dropout(0.1, deterministic=not train)(x))


class LeNet(nn.Module):
    """LeNet-5, with ReLU and max pooling.

    Attributes:
        num_classes: The number of labels.
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Return the logits.

        Args:
            x: A batch of images of 16×16 or more, with the channels last or absent.
        """
        x = convert_to_images(x, min_side=16)
        for features in (6, 16):
            x = nn.max_pool(nn.relu(Conv(features, (5, 5), padding="VALID")(x)), (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        for width in (120, 84):
            x = nn.relu(Dense(width)(x))
        return Output(self.num_classes)(x)


class AlexNet(nn.Module):
    """AlexNet for 32×32 images, as FRIDA's authors built it.

    Its hidden layers start at half He's variance, which is Flax's default. At He's, the overlapping pools and dropout
    make the first steps at a learning rate of 0.01 so large that the ReLUs die, and accuracy stays at chance level.

    Attributes:
        num_classes: The number of labels.
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        """Return the logits.

        Args:
            x: A batch of images of 21×21 or more, with the channels last or absent.
            train: Whether dropout is on.
        """
        pool = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))
        x = convert_to_images(x, min_side=21)
        x = pool(nn.relu(nn.Conv(64, (3, 3), strides=2, padding=1)(x)))
        x = pool(nn.relu(nn.Conv(192, (3, 3), padding=2)(x)))
        for features in (384, 256, 256):
            x = nn.relu(nn.Conv(features, (3, 3), padding=1)(x))
        x = pool(x).reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(4096)(nn.Dropout(0.5, deterministic=not train)(x)))
        return Output(self.num_classes)(x)


class VGG19(nn.Module):
    """VGG-19: 16 convolutions and 3 dense layers, without normalization.

    Attributes:
        num_classes: The number of labels.
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        """Return the logits.

        Args:
            x: A batch of images of 17×17 or more, with the channels last or absent.
            train: Whether dropout is on.
        """
        x = convert_to_images(x, min_side=17)
        for features, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
            for _ in range(depth):
                x = nn.relu(Conv(features, (3, 3))(x))
            # Padding changes nothing at 32×32, and lets 28×28 images through five pools.
            x = nn.max_pool(x, (2, 2), (2, 2), padding="SAME")
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.Dropout(0.5, deterministic=not train)(nn.relu(Dense(4096)(x)))
        return Output(self.num_classes)(x)


def convert_to_images(x: Array, min_side: int) -> Array:
    """Return a batch of images as floats with a channel axis.

    Args:
        x: The batch, with the channels last or absent.
        min_side: The minimum height and width.
    """
    if x.ndim not in (3, 4) or min(x.shape[1:3]) < min_side:
        raise InputError(f"expected images of {min_side}×{min_side} or more, got shape {x.shape[1:]}")
    return (x if x.ndim == 4 else x[..., None]).astype(float)


def _validate_signals(x: Array, min_length: int) -> None:
    if x.ndim != 3 or x.shape[2] < min_length:
        raise InputError(f"expected signals of shape (channels, time >= {min_length}), got shape {x.shape[1:]}")
