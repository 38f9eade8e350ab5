"""Find the embedding matrix and the LM head by tensor name, in any architecture."""

import re
from collections.abc import Iterable, Mapping

from finecut.formats.architectures import load_tensor_patterns
from finecut.formats.errors import FinecutError
from finecut.formats.tensors.tensor import Tensor


def find_embedding(tensors: Mapping[str, Tensor]) -> str | None:
    return _find_matrix(load_tensor_patterns().embedding, tensors)


def is_embedding(name: str) -> bool:
    return _matches_language_model(load_tensor_patterns().embedding, name)


def find_head(tensors: Mapping[str, Tensor]) -> str | None:
    return _find_matrix(load_tensor_patterns().lm_head, tensors)


def list_with_bias_and_scales(
    tensors: Mapping[str, Tensor], matrix_names: Iterable[str | None]
) -> list[str]:
    """Return the `matrix_names` that are not None, and their bias and scale tensors, sorted."""
    names = set(filter(None, matrix_names))
    return sorted(names.union(*(list_bias_and_scales(tensors, name) for name in names)))


def has_equal_token_rows(
    tensors: Mapping[str, Tensor], matrix_name: str, reference_id: int, token_ids: Iterable[int]
) -> bool:
    """Whether the rows `token_ids` have the bytes of row `reference_id`, with bias and scales."""
    names, rows = list_with_bias_and_scales(tensors, [matrix_name]), list(token_ids)
    return all(tensors[name].repeats_row(reference_id, rows) for name in names)


def list_bias_and_scales(tensors: Mapping[str, Tensor], matrix_name: str) -> list[str]:
    """Return the bias and scale tensors that have one entry for each row of `matrix_name`.

    Raises:
        FinecutError: If such a tensor is neither per-row nor a scalar, as block scales are.
    """
    module_prefix, row_count = matrix_name.removesuffix("weight"), tensors[matrix_name].rows
    logit_bias = load_tensor_patterns().logit_bias
    names = []
    for name, tensor in tensors.items():
        if name == matrix_name or not (
            name.startswith(module_prefix) or logit_bias.fullmatch(name)
        ):
            continue
        if tensor.rows == row_count:
            names.append(name)
        elif tensor.shape not in ((), (1,)):
            raise FinecutError(
                f"The rows of {matrix_name} share {name}, so one row cannot be copied over "
                "another. Use a float, GGUF or MLX-quantized copy of the model."
            )
    return names


def _matches_language_model(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether `name` matches `pattern` and is outside other towers and all layers."""
    return bool(pattern.fullmatch(name)) and not load_tensor_patterns().excluded.search(name)


def _find_matrix(pattern: re.Pattern[str], tensors: Mapping[str, Tensor]) -> str | None:
    """Return the shortest name of a matrix of the language model that matches `pattern`."""
    names = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and _matches_language_model(pattern, name)
    ]
    return min(names, key=len, default=None)
