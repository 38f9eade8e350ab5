"""Map a model's weights, identified by role and layer, to slices of its tensors.

layout = layout_of(model)
weight = Weight(Role.DOWN, layer=12)
values = layout.read(weight)                        # in the canonical order
rows, columns = layout[weight].locate(columns=[7])  # in model.tensors[layout[weight].tensor]
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from finecut.formats.architectures import (
    Dialect,
    Family,
    ModelDimensions,
    Role,
    find_family,
    load_families,
    load_tensor_patterns,
    read_dimensions,
)
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.tensor_slice import TensorSlice, build_axis_swap_order
from finecut.formats.quantization.encoding import Floats, ScalarEncoding
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.tensors.raw_array import Indices
from finecut.formats.tensors.tensor import Tensor

_INDEX_PATTERN = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,5})(?=\.)")
"""A layer or expert index in a tensor name."""


class Weight(NamedTuple):
    """Identifies one weight of a model, independent of the container.

    Args:
        role: The weight's function in the model.
        layer: The layer index, or None for a weight outside the layers.
        expert: The expert index, or None for a weight outside a mixture of experts.
        bias: Whether this is the module's bias instead of its matrix.
    """

    role: Role
    layer: int | None = None
    expert: int | None = None
    bias: bool = False

    def __str__(self) -> str:
        prefix = "the" if self.layer is None else f"layer {self.layer}'s"
        expert = "" if self.expert is None else f" of expert {self.expert}"
        is_projection = self.role in ("query", "key", "value", "gate", "up", "down")
        suffix = " bias" if self.bias else " projection" * is_projection
        return f"{prefix} {self.role.replace('_', ' ').replace('mlp', 'MLP')}{suffix}{expert}"


@dataclass(frozen=True, eq=False)
class Layout:
    """The tensor slice of each weight of one model. `layout_of` builds it."""

    model: Checkpoint
    family: Family
    dimensions: ModelDimensions
    slices: Mapping[Weight, TensorSlice]
    """Every weight that the model stores. A tied model may have no `Role.HEAD`."""
    unmapped_names: tuple[str, ...]
    """The tensors that map to no weight, whether or not they affect the model."""

    __repr__ = format_result_repr

    def __contains__(self, weight: Weight) -> bool:
        return weight in self.slices

    def __getitem__(self, weight: Weight) -> TensorSlice:
        """Return the slice of `weight`. Raise FinecutError if the model does not store it."""
        if weight not in self.slices:
            raise FinecutError(
                f"{self.model.path} does not store {weight}. Use a complete checkpoint."
            )
        return self.slices[weight]

    def read(self, weight: Weight, start: int = 0, stop: int | None = None) -> Floats:
        """Decode rows of a weight in the canonical order.

        Args:
            weight: The weight to read.
            start: The index of the first row.
            stop: The index after the last row, or None to read to the end.

        Returns:
            A float32 matrix with a row for each output and a column for each input.

        Raises:
            FinecutError: If the model does not store `weight`.
        """
        tensor_slice = self[weight]
        return tensor_slice.read(self.model.tensors[tensor_slice.tensor], start, stop)

    def get_attention_output(self, layer: int) -> Weight:
        """Return the output projection of the full or linear attention in `layer`."""
        linear_output = Weight(Role.LINEAR_OUTPUT, layer)
        return linear_output if linear_output in self else Weight(Role.ATTENTION_OUTPUT, layer)

    def count_heads(self, layer: int) -> int:
        """Return the number of heads that feed the attention output projection of `layer`."""
        is_linear = self.get_attention_output(layer).role is Role.LINEAR_OUTPUT
        return self.dimensions.linear_value_head_count if is_linear else self.dimensions.head_count

    def get_head_columns(self, layer: int, head: int) -> range:
        """Return the columns of the attention output projection that belong to `head`."""
        column_count = self[self.get_attention_output(layer)].shape[1]
        head_count = self.count_heads(layer)
        head_dim, remainder = divmod(column_count, head_count)
        if remainder:
            raise FinecutError(
                f"The {column_count:,} attention output columns of layer {layer} of "
                f"{self.model.path} do not divide into its {head_count:,} heads. "
                "Check that its config matches its weights."
            )
        return range(head * head_dim, (head + 1) * head_dim)

    def count_neurons(self, layer: int) -> int:
        """Return the intermediate size of the MLP in `layer`, or 0 for a mixture of experts."""
        up_projection = Weight(Role.UP, layer)
        return self[up_projection].shape[0] if up_projection in self else 0


def layout_of(model: Checkpoint) -> Layout:
    """Map each weight of a model to the tensor slice that stores it.

    Args:
        model: A checkpoint from `open_model`.

    Returns:
        The layout. A tensor with an unknown name or an unexpected shape is in `unmapped_names`.

    Raises:
        FinecutError: If the architecture has no family in the architecture table, or a dimension
            in the config is missing or invalid.
    """
    if (family := find_family(model)) is None:
        model_types = (name for entry in load_families().values() for name in entry.model_types)
        raise FinecutError(
            f"{model.path} has the architecture {model.architecture!r}, for which finecut has no "
            f"layout. Supported: {', '.join(model_types)}. docs/architectures.md shows how to add "
            "one."
        )
    dimensions = read_dimensions(model, family)
    resolver = SliceResolver(family, dimensions, family.detect_dialect(model), model.tensors)
    slices: dict[Weight, TensorSlice] = {}
    unmapped_names = []
    for name, tensor in model.tensors.items():
        new_slices = resolver.resolve_slices(name, tensor)
        # Loaders differ in which of two copies of a weight they use, so the second is reported.
        if new_slices and slices.keys().isdisjoint(new_slices):
            slices |= new_slices
        else:
            unmapped_names.append(name)
    return Layout(model, family, dimensions, slices, tuple(unmapped_names))


def strip_wrapper_prefixes(name: str) -> str:
    """Return a tensor name without the wrapper modules that each library prepends."""
    return load_tensor_patterns().wrapper_prefix.sub("", name)


class _ShapeMismatchError(Exception):
    """A tensor has a known name, but a shape that is inconsistent with the model's dimensions."""


def _divide_exactly(dividend: int, divisor: int) -> int:
    if not divisor or dividend < divisor or dividend % divisor:
        raise _ShapeMismatchError
    return dividend // divisor


class SliceResolver:
    """Applies a family's names and transforms to tensors in one dialect."""

    def __init__(
        self,
        family: Family,
        dimensions: ModelDimensions,
        dialect: Dialect,
        tensor_names: Iterable[str] = (),
    ) -> None:
        container = "gguf" if dialect == "gguf" else "safetensors"
        self._family, self._dimensions = family, dimensions
        self._names = family.names[container]
        self._full_attention_names = family.full_attention_names.get(container, {})
        self._transforms = family.transforms.get(dialect, {})
        marker = family.linear_layer_marker
        self._linear_layers = {
            name.split(".")[1] for name in tensor_names if marker and marker in name
        }

    def resolve_slices(self, name: str, tensor: Tensor) -> dict[Weight, TensorSlice]:
        """Return the weights in `tensor`, or none if its name or shape is not recognised."""
        try:
            return dict(self._split_tensor(name, tensor))
        except _ShapeMismatchError:
            return {}

    def _split_tensor(self, name: str, tensor: Tensor) -> Iterator[tuple[Weight, TensorSlice]]:
        roles, template = self._parse_name(name)
        if not roles or not tensor.nbytes or not 1 <= len(tensor.shape) <= 3:
            return
        shape = tensor.shape
        is_stacked = len(shape) == 3 and roles[0] in (Role.GATE, Role.UP, Role.DOWN)
        row_count, column_count = shape[1:] if is_stacked else (shape[0], prod(shape[1:]))
        if transposed := len(shape) == 2 and self._has_transform("transposed", roles[0]):
            row_count, column_count = column_count, row_count
        has_extra_axis = len(shape) == 3 and not is_stacked and 1 not in shape[1:]
        needs_scalar_encoding = transposed or len(shape) == 1
        if has_extra_axis or (
            needs_scalar_encoding and not isinstance(tensor.encoding, ScalarEncoding)
        ):
            raise _ShapeMismatchError
        ratios = [self._get_row_ratio(role) for role in roles] if len(roles) > 1 else [1]
        unit_row_count = _divide_exactly(row_count, sum(ratios))
        for stack_index in range(shape[0] if is_stacked else 1):
            start_row = stack_index * row_count
            expert = stack_index if is_stacked else template.expert
            for role, ratio in zip(roles, ratios, strict=True):
                slice_shape = (ratio * unit_row_count, column_count)
                tensor_slice = TensorSlice(name, slice_shape, start_row, transposed=transposed)
                weight = template._replace(role=role, expert=expert)
                yield weight, self._apply_transform(weight, tensor_slice)
                start_row += slice_shape[0]

    def _parse_name(self, name: str) -> tuple[tuple[Role, ...], Weight]:
        """Return the roles of a tensor, and a `Weight` with its layer, expert and bias flag."""
        name, is_draft = load_tensor_patterns().draft_prefix.subn("", strip_wrapper_prefixes(name))
        indices, placeholders = [int(index) for index in _INDEX_PATTERN.findall(name)], iter("NE")
        key = _INDEX_PATTERN.sub(lambda _: next(placeholders, "?"), name)
        is_bias = key not in self._names and key.endswith(".bias")
        if key not in self._names:
            key = key.removesuffix(".bias" if is_bias else ".weight")
        roles = self._names.get(key, ())
        layer, expert = [*indices, None, None][:2]
        if roles and roles[0].startswith("draft"):
            layer = self._dimensions.layer_count
        elif is_draft and layer is not None:
            layer += self._dimensions.layer_count
        elif key in self._full_attention_names and str(layer) not in self._linear_layers:
            roles = self._full_attention_names[key]
        return roles, Weight(Role.EMBEDDING, layer, expert, is_bias)

    def _get_row_ratio(self, role: Role) -> int:
        """Return the row count of `role` relative to the other roles in a fused tensor."""
        dimensions = self._dimensions
        return {
            Role.QUERY: dimensions.head_count * (1 + self._family.gated_query),
            Role.KEY: dimensions.key_value_head_count,
            Role.VALUE: dimensions.key_value_head_count,
            Role.LINEAR_QKV: self._linear_query_key_dim + dimensions.linear_value_dim,
            Role.LINEAR_GATE: dimensions.linear_value_dim,
        }.get(role, 1)

    @property
    def _linear_query_key_dim(self) -> int:
        return 2 * self._dimensions.linear_key_head_count * self._dimensions.linear_key_head_dim

    def _has_transform(self, transform: str, role: Role) -> bool:
        return role in self._transforms.get(transform, ())

    def _apply_transform(self, weight: Weight, tensor_slice: TensorSlice) -> TensorSlice:
        """Apply the transform that the family lists for the role of `weight`, if any."""
        role, (row_count, column_count) = weight.role, tensor_slice.shape
        head_count = self._dimensions.head_count
        if self._has_transform("interleaved_halves", role):
            if role is not Role.QUERY:
                head_count = self._dimensions.key_value_head_count
            half_dim = _divide_exactly(row_count, 2 * head_count)
            order = build_axis_swap_order(0, head_count, 2, half_dim, 1)
            return replace(tensor_slice, row_order=order)
        if self._has_transform("fused_by_head", role):
            head_dim, rows = _divide_exactly(row_count, head_count), np.arange(row_count)
            return replace(
                tensor_slice,
                start_row=tensor_slice.start_row // row_count * head_dim,
                row_order=rows // head_dim * 3 * head_dim + rows % head_dim,
            )
        if self._has_transform("tiled_values", role):
            has_keys = role in (Role.LINEAR_QKV, Role.LINEAR_CONV)
            start = self._linear_query_key_dim if has_keys else 0
            return replace(tensor_slice, row_order=self._build_tiled_order(start, row_count))
        if self._has_transform("tiled_columns", role) and not weight.bias:
            return replace(tensor_slice, column_order=self._build_tiled_order(0, column_count))
        if self._has_transform("minus_one", role) and not weight.bias:
            return replace(tensor_slice, offset=1.0)
        if self._has_transform("logarithm", role):
            return replace(tensor_slice, logarithm=True)
        return tensor_slice

    def _build_tiled_order(self, start: int, stop: int) -> Indices | None:
        """Return the order of value heads that are stored by replica first, then by key head.

        They occupy the indices from `start` to `stop`. None means that the order is canonical.
        """
        key_head_count = self._dimensions.linear_key_head_count
        value_head_count = self._dimensions.linear_value_head_count
        replica_count = _divide_exactly(value_head_count, key_head_count)
        head_dim = _divide_exactly(stop - start, value_head_count)
        if replica_count == 1:
            return None
        return build_axis_swap_order(start, 1, key_head_count, replica_count, head_dim)
