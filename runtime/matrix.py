"""Float32 matmuls with a weight matrix that may stay in its on-disk encoding."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from finecut.formats.quantization.encoding import Floats
from finecut.formats.tensors.tensor import Tensor
from finecut.runtime import thread_budget

RowDecoder = Callable[[int, int], Floats]
"""Decodes the rows from `start` up to `stop`."""

_BLOCK_ELEMENTS = 2**20


def matmul_transposed(inputs: Floats, weights: Floats, scratch: Floats | None = None) -> Floats:
    """Return `inputs @ weights.T`, in the `scratch` buffer where that saves a large allocation."""
    if thread_budget.is_deterministic():
        return thread_budget.deterministic_matmul(inputs, weights)
    if len(inputs) <= thread_budget.SMALL_BATCH_ROWS:
        transposed: Floats = weights @ inputs.T
        return transposed.T
    result: Floats = np.matmul(inputs, weights.T, out=scratch)
    return result


class WeightMatrix:
    """A weight of shape `[outputs, inputs]`, multiplied one block of rows at a time.

    The blocks are the same whether they are cached in float32 or decoded for each matmul, so the
    available memory affects only the speed, never the result.
    """

    def __init__(
        self, decode: RowDecoder, shape: tuple[int, int], cache_float32: bool, block_rows: int = 0
    ) -> None:
        self.shape = shape
        self.block_rows = block_rows = block_rows or max(1, _BLOCK_ELEMENTS // shape[1] // 64) * 64
        self.starts = range(0, shape[0], block_rows)
        self._get_block: Callable[[int], Floats] = lambda start: np.ascontiguousarray(
            decode(start, min(start + block_rows, shape[0]))
        )
        if cache_float32:
            self._get_block = {start: self._get_block(start) for start in self.starts}.__getitem__

    @classmethod
    def from_tensor(cls, tensor: Tensor, cache_float32: bool, block_rows: int = 0) -> Self:
        return cls(tensor.decode, (tensor.shape[0], tensor.shape[1]), cache_float32, block_rows)

    def iter_blocks(self) -> Iterator[tuple[slice, Floats]]:
        for start in self.starts:
            yield slice(start, start + self.block_rows), self._get_block(start)

    def forward(self, inputs: Floats) -> Floats:
        """Return `inputs @ weight.T`."""
        if len(self.starts) == 1:
            return matmul_transposed(inputs, self._get_block(0))
        outputs = np.empty((len(inputs), self.shape[0]), np.float32)

        def multiply_block(start: int) -> None:
            span = slice(start, start + self.block_rows)
            outputs[:, span] = matmul_transposed(inputs, self._get_block(start))

        thread_budget.map_blas_work(multiply_block, self.starts)
        return outputs

    def forward_rowwise(self, inputs: Floats) -> Floats:
        """Like `forward`, with one matmul per input row, so that each row rounds independently."""
        columns = inputs[..., None]
        blocks = thread_budget.map_blas_work(
            lambda start: (self._get_block(start) @ columns)[..., 0], self.starts
        )
        return np.hstack(blocks)

    def backward(self, gradients: Floats) -> Floats:
        """Return `gradients @ weight`."""
        input_gradients = np.zeros((len(gradients), self.shape[1]), np.float32)
        for span, weights in self.iter_blocks():
            input_gradients += gradients[:, span] @ weights
        return input_gradients
