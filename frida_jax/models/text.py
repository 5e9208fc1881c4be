"""Models that read a sequence of tokens, such as characters, as plain Flax Linen modules."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from frida_jax.core.errors import InputError
from frida_jax.core.options import option
from frida_jax.models.architectures import Output

# At Flax's smaller default, SGD spends its first rounds on the characters' frequencies alone.
_UNIT_NORMAL_INIT = nn.initializers.normal(1.0)


class LSTM(nn.Module):
    """An embedding, LSTM layers, and a dense layer on the last state.

    Attributes:
        num_classes: The number of labels.
        vocabulary: The number of distinct tokens.
    """

    num_classes: int
    vocabulary: int
    embedding: int = option(32, "width of the embedding", at_least=1)
    hidden: tuple[int, ...] = option((128,), "width of each LSTM layer", at_least=1, longest=100)

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """Return the logits.

        Args:
            tokens: Integers below `vocabulary`, of shape (batch, length).
        """
        x = _embed_tokens(tokens, self.vocabulary, self.embedding)
        for width in self.hidden:
            x = nn.RNN(nn.OptimizedLSTMCell(width))(x)  # type: ignore[assignment]
        return Output(self.num_classes)(x[:, -1])


class Transformer(nn.Module):
    """A small pre-norm transformer with learned positions, and a dense layer on the last position.

    It needs no causal mask, since the label is not among its inputs.

    Attributes:
        num_classes: The number of labels.
        vocabulary: The number of distinct tokens.
    """

    num_classes: int
    vocabulary: int
    width: int = option(64, "width of the embedding and of each block", at_least=1)
    depth: int = option(2, "number of blocks", at_least=1, at_most=100)
    heads: int = option(4, "attention heads, which must divide the width", at_least=1)

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """Return the logits.

        Args:
            tokens: Integers below `vocabulary`, of shape (batch, length).
        """
        if self.width % self.heads:
            raise InputError(f"model.heads must divide model.width, got heads={self.heads}, width={self.width}")
        x = _embed_tokens(tokens, self.vocabulary, self.width)
        x += self.param("positions", _UNIT_NORMAL_INIT, x.shape[1:])
        for block in range(1, self.depth + 1):
            context = nn.LayerNorm()(x)
            # Of the last block's outputs, only the last is read.
            queries = slice(-1 if block == self.depth else 0, None)
            x = x[:, queries] + nn.MultiHeadDotProductAttention(self.heads)(context[:, queries], context)
            hidden = nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return Output(self.num_classes)(nn.LayerNorm()(x[:, -1]))


def _embed_tokens(tokens: Array, vocabulary: int, width: int) -> Array:
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer) or not vocabulary:
        raise InputError(
            "expected text, or rows of integers >= 0 (for bytes, set data.images to false), "
            f"got {tokens.dtype} values of shape {tokens.shape[1:]}"
        )
    return nn.Embed(vocabulary, width, embedding_init=_UNIT_NORMAL_INIT)(tokens)
