"""Match each weight of the original with its counterpart in the received model's container."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from finecut.audit.change_messages import describe_shape_change
from finecut.audit.results import TensorResult, TensorStatus
from finecut.audit.tensors.exact import TensorPair
from finecut.audit.tensors.views import WeightPair, WeightView, view_whole_tensor
from finecut.formats.architectures import Role
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.layout.mapping import Layout, Weight, layout_of, strip_wrapper_prefixes
from finecut.formats.layout.rope_tables import compute_rope_tables
from finecut.formats.tensors.tensor import Tensor
from finecut.formats.tokenizer.vocabulary import TokenType

_AUXILIARY_TENSOR = re.compile(
    r".*\.(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias|(input|activation|k|v|kv)_scale)"
)
_TOWER_TENSOR = re.compile(r"(vision_\w+|visual|audio_\w+|multi_modal_projector)\.")


@dataclass
class ModelPairing:
    """Each mapping is keyed by the original's tensor name, or by the name of an added tensor."""

    byte_pairs: dict[str, TensorPair] = field(default_factory=dict)
    """Tensors of equal shape and encoding, whose bytes can be compared."""
    weight_pairs: dict[str, list[WeightPair]] = field(default_factory=dict)
    """Tensors whose decoded values must be compared, weight by weight."""
    structural_results: dict[str, TensorResult] = field(default_factory=dict)
    """Results that pairing itself determines, such as a missing tensor or a changed shape."""
    notes: dict[str, str] = field(default_factory=dict)
    weights: dict[str, list[Weight]] = field(default_factory=dict)
    """The weights that each tensor contains, according to the layouts."""

    def set_status(self, name: str, status: TensorStatus, note: str | None = None) -> None:
        self.structural_results[name] = TensorResult(name, status, note=note)

    def retain_tensors(self, names: Collection[str]) -> None:
        for mapping in (self.byte_pairs, self.weight_pairs, self.structural_results):
            for name in mapping.keys() - names:
                del mapping[name]


def pair_models(original: Checkpoint, received: Checkpoint) -> ModelPairing:
    return _TensorMatcher(original, received).match_all()


class _TensorMatcher:
    """Pairs tensors in stages. Each stage removes the tensors that it accounts for."""

    def __init__(self, original: Checkpoint, received: Checkpoint) -> None:
        self._original, self._received = original, received
        self._unpaired_original = dict(original.tensors)
        self._unpaired_received = dict(received.tensors)
        self._pairing = ModelPairing()

    def match_all(self) -> ModelPairing:
        layouts = _find_layout(self._original), _find_layout(self._received)
        for layout in filter(None, layouts):
            self._record_weights(layout)
        dialects = {layout.family.detect_dialect(layout.model) for layout in layouts if layout}
        has_same_naming = self._original.format == self._received.format and len(dialects) < 2
        if has_same_naming:
            self._pair_by_name(can_pair_by_role=all(layouts))
        self._pair_tied_head()
        if layouts[0] and layouts[1]:
            self._pair_by_role(layouts[0], layouts[1])
            self._classify_dropped_draft_layers(layouts[0], layouts[1])
        if self._original.format == self._received.format:
            self._pair_by_unprefixed_name()
        else:
            self._check_rope_tables(self._original, self._unpaired_received, "removed")
            self._check_rope_tables(self._received, self._unpaired_original, "added")
        self._classify_droppable_tensors()
        self._classify_unpaired_tensors(has_same_naming)
        return self._pairing

    def _record_weights(self, layout: Layout) -> None:
        recorded_names = set(self._pairing.weights)
        for weight, tensor_slice in layout.slices.items():
            if tensor_slice.tensor not in recorded_names:
                self._pairing.weights.setdefault(tensor_slice.tensor, []).append(weight)

    def _pair_whole_tensors(self, name: str, original: Tensor, received: Tensor) -> None:
        if original.has_same_shape_and_encoding(received):
            self._pairing.byte_pairs[name] = original, received
        elif original.shape != received.shape:
            note = describe_shape_change(original.shape, received.shape)
            self._pairing.set_status(name, "changed", note)
        elif original.nbytes:
            pair = WeightPair(view_whole_tensor(name, original), view_whole_tensor(name, received))
            self._pairing.weight_pairs[name] = [pair]
        else:
            self._pairing.set_status(name, "converted")

    def _pair_by_name(self, can_pair_by_role: bool) -> None:
        original, received = self._unpaired_original, self._unpaired_received
        for name in [name for name in original if name in received]:
            if original[name].has_same_shape_and_encoding(received[name]) or not can_pair_by_role:
                self._pair_whole_tensors(name, original.pop(name), received.pop(name))

    def _pair_tied_head(self) -> None:
        """Pair an LM head that only one model stores with the other's tied embedding matrix."""
        original, received = self._original, self._received
        if original.embedding and received.stored_head_name and not original.stored_head_name:
            name, note = received.stored_head_name, f"untied from {original.head}"
            self._pair_whole_tensors(name, original.tensors[original.head], received.tensors[name])
        elif received.embedding and original.stored_head_name and not received.stored_head_name:
            name, note = original.stored_head_name, f"tied to {received.head}"
            self._pair_whole_tensors(name, original.tensors[name], received.tensors[received.head])
        else:
            return
        self._pairing.notes[name] = note
        self._unpaired_original.pop(name, None)
        self._unpaired_received.pop(name, None)

    def _pair_by_role(self, original_layout: Layout, received_layout: Layout) -> None:
        shared_weights = [
            weight
            for weight, tensor_slice in original_layout.slices.items()
            if tensor_slice.tensor in self._unpaired_original and weight in received_layout
        ]
        for weight in shared_weights:
            self._pair_weight(weight, original_layout, received_layout)
        # A fused or stacked tensor counts as paired only if all of its weights are.
        for layout, unpaired in (
            (original_layout, self._unpaired_original),
            (received_layout, self._unpaired_received),
        ):
            incomplete = {layout[weight].tensor for weight in layout.slices.keys() - shared_weights}
            for name in {layout[weight].tensor for weight in shared_weights} - incomplete:
                unpaired.pop(name, None)

    def _pair_weight(
        self, weight: Weight, original_layout: Layout, received_layout: Layout
    ) -> None:
        original_slice, received_slice = original_layout[weight], received_layout[weight]
        name, shapes = original_slice.tensor, (original_slice.shape, received_slice.shape)
        if shapes[0] != shapes[1]:
            # The rows that two vocabulary sizes have in common are still comparable.
            is_resized = weight.role in (Role.EMBEDDING, Role.HEAD) and shapes[0][1] == shapes[1][1]
            if not (is_resized and _is_padding_trimmed(original_layout.model, *shapes)):
                self._pairing.set_status(name, "changed", describe_shape_change(*shapes))
            if not is_resized:
                return
        received_tensor = received_layout.model.tensors[received_slice.tensor]
        pair = WeightPair(
            WeightView(self._unpaired_original[name], replace(original_slice, shape=min(shapes))),
            WeightView(received_tensor, replace(received_slice, shape=min(shapes))),
        )
        self._pairing.weight_pairs.setdefault(name, []).append(pair)

    def _classify_dropped_draft_layers(
        self, original_layout: Layout, received_layout: Layout
    ) -> None:
        """Some converters omit the multi-token prediction layers, which only draft tokens."""
        draft_weights = [
            weight
            for weight in original_layout.slices
            if weight.layer is not None and weight.layer >= original_layout.dimensions.layer_count
        ]
        has_draft_head = any(weight.role is Role.DRAFT_INPUT for weight in draft_weights)
        if not has_draft_head or any(weight in received_layout for weight in draft_weights):
            return
        draft_names = {original_layout[weight].tensor for weight in draft_weights}
        note = "dropped with the multi-token prediction head"
        for name in self._unpaired_original.keys() & draft_names:
            self._pairing.set_status(name, "converted", note)
            del self._unpaired_original[name]

    def _pair_by_unprefixed_name(self) -> None:
        """Pair the tensors that no layout maps, such as towers and buffers."""
        original, received = self._unpaired_original, self._unpaired_received
        received_names = {strip_wrapper_prefixes(name): name for name in received}
        for name in [name for name in original if name not in self._pairing.weights]:
            received_name = received_names.pop(strip_wrapper_prefixes(name), None)
            if received_name is not None:
                self._pair_whole_tensors(name, original.pop(name), received.pop(received_name))

    def _check_rope_tables(
        self, model: Checkpoint, other_tensors: dict[str, Tensor], missing_status: TensorStatus
    ) -> None:
        """Check the RoPE factors in `other_tensors` against those that `model`'s config implies."""
        for name, rope_table in compute_rope_tables(model).items():
            if name not in other_tensors:
                self._pairing.set_status(name, missing_status, "RoPE frequency factors")
            elif rope_table.matches(other_tensors.pop(name)):
                self._pairing.set_status(name, "converted", "computed from the RoPE config")
            else:
                self._pairing.set_status(name, "changed", "inconsistent with the RoPE config")

    def _classify_droppable_tensors(self) -> None:
        """Accept the buffers that converters add or drop, and towers that are dropped entirely."""
        has_tower = any(map(_is_tower_tensor, self._received.tensors))
        for unpaired in (self._unpaired_original, self._unpaired_received):
            for name in list(unpaired):
                if _AUXILIARY_TENSOR.fullmatch(name):
                    note = "a buffer or an activation scale, not a weight"
                elif _is_tower_tensor(name) and not has_tower:
                    note = "dropped with the vision or audio tower"
                else:
                    continue
                self._pairing.set_status(name, "converted", note)
                del unpaired[name]

    def _classify_unpaired_tensors(self, has_same_naming: bool) -> None:
        names = *self._unpaired_original, *self._unpaired_received
        # Across naming schemes, an unmapped tensor could be the counterpart of any unpaired one.
        has_unmapped = any(name not in self._pairing.weights for name in names)
        is_ambiguous = has_unmapped and not has_same_naming
        for name in names:
            if is_ambiguous:
                self._pairing.set_status(name, "not_compared", "no counterpart was found")
            elif name in self._unpaired_original:
                self._pairing.set_status(name, "removed")
            else:
                self._pairing.set_status(name, "added")


def _find_layout(model: Checkpoint) -> Layout | None:
    try:
        return layout_of(model)
    except FinecutError:  # The tensors are then paired by name only.
        return None


def _is_tower_tensor(name: str) -> bool:
    return bool(_TOWER_TENSOR.match(strip_wrapper_prefixes(name)))


def _is_padding_trimmed(
    original: Checkpoint, original_shape: tuple[int, int], received_shape: tuple[int, int]
) -> bool:
    """Whether a vocabulary matrix lost only trailing rows that belong to no token."""
    if received_shape > original_shape:
        return False
    token_types = original.vocabulary.token_types
    return set(token_types[received_shape[0] :]) == {TokenType.UNUSED} != set(token_types)
