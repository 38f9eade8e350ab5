"""The LM head: compute logits from final hidden states, with the engine's arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from finecut.formats.architectures import has_inverse_logit_scale
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats
from finecut.runtime.matrix import WeightMatrix, matmul_transposed
from finecut.runtime.validation import get_numeric_config_value

VOCABULARY_BLOCK = 1024
"""The token count of a block of logits. It is the same for all models, so their blocks align."""
_SOFTMAX_CHUNK_VALUES = 1 << 17


@dataclass(frozen=True)
class LmHead:
    """Computes `softcap * tanh((round_input(hidden) @ matrix.T + bias) * scale / softcap)`.

    Every term but `matrix` is optional.
    """

    matrix: WeightMatrix
    bias: Floats | None = None
    scale: float = 1.0
    softcap: float | None = None
    round_input: Callable[[Floats], Floats] = np.ascontiguousarray

    @property
    def size(self) -> int:
        """The number of logits at each position."""
        return self.matrix.shape[0]

    def __call__(self, hidden: Floats) -> Floats:
        """Return the `[positions, size]` logits of `[positions, hidden_size]` hidden states."""
        logits = np.empty((len(hidden), self.size), np.float32)
        for start, block in zip(self.matrix.starts, self.iter_logit_blocks(hidden), strict=True):
            logits[:, start : start + VOCABULARY_BLOCK] = block
        return logits

    def iter_logit_blocks(self, hidden: Floats) -> Iterator[Floats]:
        """Yield the logits in blocks of `VOCABULARY_BLOCK` tokens, which may share one buffer."""
        inputs = self.round_input(hidden)
        scratch_buffer = np.empty((len(hidden), VOCABULARY_BLOCK), np.float32)
        for span, rows in self.matrix.iter_blocks():
            # The rounding of a matmul depends on its shape. With every block padded to full size,
            # appending rows to the vocabulary leaves the other logits bit-identical.
            row_count = len(rows)
            if row_count != VOCABULARY_BLOCK:
                rows = np.pad(rows, ((0, VOCABULARY_BLOCK - row_count), (0, 0)))
            logits = matmul_transposed(inputs, rows, scratch_buffer)[:, :row_count]
            if self.bias is not None:
                logits += self.bias[span]
            yield self.apply_scale_and_softcap(logits)

    def apply_scale_and_softcap(self, logits: Floats) -> Floats:
        """Modify `logits` in place, and return them."""
        if self.scale != 1.0:
            logits *= self.scale
        if self.softcap:
            logits /= self.softcap
            np.tanh(logits, out=logits)
            logits *= self.softcap
        return logits


def load_lm_head(
    model: Checkpoint,
    cache_float32: bool,
    round_input: Callable[[Floats], Floats] = np.ascontiguousarray,
) -> LmHead:
    """Read the LM head from the model's files. `cache_float32` keeps it decoded in memory."""
    bias = model.tensors.get(model.head.removesuffix("weight") + "bias")
    scale = get_numeric_config_value(model, "logit_scale", "logits_scaling") or 1.0
    return LmHead(
        WeightMatrix.from_tensor(model.tensors[model.head], cache_float32, VOCABULARY_BLOCK),
        bias.decode().ravel() if bias else None,
        1 / scale if has_inverse_logit_scale(model) else scale,
        get_numeric_config_value(model, "final_logit_softcapping"),
        round_input,
    )


def build_unknown_head_error(model: Checkpoint) -> FinecutError:
    return FinecutError(
        f"{model.name} computes its logits in a way that finecut does not support. "
        "Try the model in another format."
    )


def build_non_finite_error(name: str) -> FinecutError:
    return FinecutError(
        f"{name} gives logits that are not finite, so its weights are corrupt or overflow. "
        "Download the model again, or use a dtype with a larger range."
    )


def log_softmax(logits: Floats) -> Floats:
    """Compute the log-softmax over the last axis, in chunks of rows that fit the CPU cache."""
    rows = logits.reshape(-1, logits.shape[-1])
    result = np.empty(rows.shape, rows.dtype)
    chunk_size = max(1, _SOFTMAX_CHUNK_VALUES // rows.shape[1])
    for start in range(0, len(rows), chunk_size):
        chunk, shifted = rows[start : start + chunk_size], result[start : start + chunk_size]
        np.subtract(chunk, chunk.max(axis=1, keepdims=True), out=shifted)
        shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result.reshape(logits.shape)
