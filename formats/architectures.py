"""The architecture table, data/architectures.toml, and the dimensions that a config gives."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from finecut.formats.errors import FinecutError
lazy from finecut.formats.checkpoint import Checkpoint  # It imports this module.

Dialect = Literal["transformers", "mlx", "gguf"]
"""The library whose naming and storage conventions a checkpoint follows."""

_LAYER_COUNT_KEYS = ("num_hidden_layers", "block_count", "n_layer", "num_layers", "n_layers")
_MAX_DIMENSION = 1 << 20


class Role(StrEnum):
    """The function of a weight in the model, independent of its tensor name in any container."""

    EMBEDDING = auto()
    POSITIONS = auto()
    ATTENTION_NORM = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    QUERY_NORM = auto()
    KEY_NORM = auto()
    ATTENTION_OUTPUT = auto()
    LINEAR_QKV = auto()
    LINEAR_GATE = auto()
    LINEAR_ALPHA = auto()
    LINEAR_BETA = auto()
    LINEAR_CONV = auto()
    LINEAR_DECAY = auto()
    LINEAR_STEP = auto()
    LINEAR_NORM = auto()
    LINEAR_OUTPUT = auto()
    POST_ATTENTION_NORM = auto()
    """Applied to the attention output, before it is added to the residual stream (Gemma)."""
    MLP_NORM = auto()
    """Applied to the MLP's input. Llama names it `post_attention_layernorm`."""
    ROUTER = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    POST_MLP_NORM = auto()
    FINAL_NORM = auto()
    HEAD = auto()
    DRAFT_INPUT = auto()
    DRAFT_EMBEDDING_NORM = auto()
    DRAFT_HIDDEN_NORM = auto()
    DRAFT_NORM = auto()


RoleMap = Mapping[str, tuple[Role, ...]]


@dataclass(frozen=True)
class Family:
    """An entry of `[families]`: the architectures that share one layout."""

    name: str
    model_types: tuple[str, ...]
    gguf: str
    """The value of `general.architecture`."""
    names: Mapping[str, RoleMap]
    """By container: the roles of the weights in each module."""
    full_attention_names: Mapping[str, RoleMap]
    """By container: overrides of `names` in the layers that have no `linear_layer_marker`."""
    linear_layer_marker: str | None
    """A substring of a tensor name that occurs only in linear-attention layers."""
    transforms: Mapping[str, RoleMap]
    """By dialect: the roles that each named transform applies to."""
    mlx_marker: str | None
    """How to detect mlx-lm's checkpoints. None if it saves the family as transformers does."""
    gated_query: bool
    """Whether the query projection also computes an output gate, which doubles its rows."""
    default_dimensions: Mapping[str, int]

    def detect_dialect(self, model: Checkpoint) -> Dialect:
        if model.format == "gguf":
            return "gguf"
        if self.mlx_marker == "model_prefix":
            is_mlx = any(name.startswith("model.") for name in model.tensors)
        else:
            is_mlx = self.mlx_marker == "moved_conv_axes" and all(
                tensor.shape[-1:] == (1,)
                for name, tensor in model.tensors.items()
                if ".conv1d." in name
            )
        return "mlx" if is_mlx else "transformers"


@dataclass(frozen=True)
class TensorPatterns:
    """The `[tensor_patterns]` section. The table's comments describe the fields."""

    embedding: re.Pattern[str]
    lm_head: re.Pattern[str]
    logit_bias: re.Pattern[str]
    excluded: re.Pattern[str]
    wrapper_prefix: re.Pattern[str]
    draft_prefix: re.Pattern[str]


@dataclass(frozen=True)
class MlxSubmoduleNames:
    """The `[mlx.submodules]` section. The table's comments describe the fields."""

    attention: Sequence[str]
    mlp: Sequence[str]
    output_projection: Sequence[str]
    attention_output_norm: str
    mlp_output_norm: str
    final_norm: Sequence[str]
    lm_head: Sequence[str]


@dataclass(frozen=True)
class MlxSupport:
    """The `[mlx]` section. The table's comments describe the fields."""

    batched_decoding: Sequence[str]
    softcapped_attention: Sequence[str]
    prefix_caching: Sequence[str]
    gated_delta_modules: Sequence[str]
    module_aliases: Mapping[str, str]
    stripped_prefixes: Mapping[str, str]
    submodules: MlxSubmoduleNames


@cache
def _load_table() -> dict[str, Any]:
    return tomllib.loads((files("finecut.formats") / "data/architectures.toml").read_text())


@cache
def load_tensor_patterns() -> TensorPatterns:
    section = _load_table()["tensor_patterns"]
    return TensorPatterns(**{key: re.compile(pattern) for key, pattern in section.items()})


@cache
def load_mlx_support() -> MlxSupport:
    section = _load_table()["mlx"]
    return MlxSupport(**section | {"submodules": MlxSubmoduleNames(**section["submodules"])})


def load_inverse_scale_prefixes() -> tuple[str, ...]:
    return tuple(_load_table()["logits"]["inverse_scale_prefixes"])


@cache
def load_families() -> dict[str, Family]:
    return {name: _build_family(name) for name in _load_table()["families"]}


def _build_family(name: str) -> Family:
    table = _load_table()
    entry = table["families"][name]
    entry = table["families"].get(entry.get("like"), {}) | entry
    names = {
        container: shared_names | entry.get("names", {}).get(container, {})
        for container, shared_names in table["names"].items()
    }
    return Family(
        name=name,
        model_types=tuple(entry["model_types"]),
        gguf=entry["gguf"],
        names=_parse_role_maps(names),
        full_attention_names=_parse_role_maps(entry.get("full_attention_names", {})),
        linear_layer_marker=entry.get("linear_layer_marker"),
        transforms=_parse_role_maps(entry.get("transforms", {})),
        mlx_marker=entry.get("mlx_marker"),
        gated_query=entry.get("gated_query", False),
        default_dimensions=entry.get("default_dimensions", {}),
    )


def _parse_role_maps(sections: Mapping[str, Mapping[str, str]]) -> dict[str, RoleMap]:
    """Split each space-separated list of roles in `sections`."""
    return {
        name: {key: tuple(map(Role, roles.split())) for key, roles in section.items()}
        for name, section in sections.items()
    }


def find_family(model: Checkpoint) -> Family | None:
    for family in load_families().values():
        if model.architecture in ((family.gguf,) if model.format == "gguf" else family.model_types):
            return family
    return None


def has_inverse_logit_scale(model: Checkpoint) -> bool:
    """Return whether `model` divides its logits by the config's scale instead of multiplying."""
    return model.architecture.startswith(load_inverse_scale_prefixes())


def get_text_config_value(model: Checkpoint, *keys: str) -> Any:
    """Return the value of the first of `keys` in the language model's config, or None."""
    prefixes = (f"{model.architecture}.",) if model.format == "gguf" else ("text_config.", "")
    values = (model.config.get(prefix + key) for prefix in prefixes for key in keys)
    return next((value for value in values if value is not None), None)


def get_layer_count(model: Checkpoint) -> int:
    """Return the number of layers without draft layers, or 0 if the config does not give it."""
    total_count, draft_count = (
        value if type(value := get_text_config_value(model, *keys)) is int else 0
        for keys in (_LAYER_COUNT_KEYS, ["nextn_predict_layers"])
    )
    return total_count - draft_count


def check_layer_index(model: Checkpoint, layer: int, layer_count: int | None = None) -> None:
    """Raise FinecutError unless `model` has a layer with the index `layer`.

    An engine passes the `layer_count` of its loaded network, because it also runs architectures
    whose config omits the count or stores it under another key.
    """
    if layer_count is None:
        layer_count = get_layer_count(model)
    if not 0 <= layer < layer_count:
        raise FinecutError(
            f"{model.name} has no layer {layer}. Choose a layer from 0 to {layer_count - 1}."
        )


@dataclass(frozen=True)
class ModelDimensions:
    """The dimensions that tensor shapes do not determine.

    The `linear_` fields describe linear attention, and are 0 in a model without it.
    """

    layer_count: int
    """The layer count, without the draft layers of multi-token prediction."""
    head_count: int
    key_value_head_count: int
    linear_key_head_count: int
    linear_value_head_count: int
    linear_key_head_dim: int
    linear_value_dim: int
    """The total dimension of all value heads."""


def read_dimensions(model: Checkpoint, family: Family) -> ModelDimensions:
    """Read the dimensions from the config. Raise FinecutError if one is missing or invalid."""

    def read_dimension(*keys: str, default: int | None = None) -> int:
        value = get_text_config_value(model, *keys)
        if not value and default is not None:
            return default
        if type(value) is not int or not 0 < value <= _MAX_DIMENSION:
            raise FinecutError(
                f"The config value {' or '.join(keys)} of {model.path} must be an integer from 1 "
                f"to {_MAX_DIMENSION:,}, got {value!r}. Download the model again."
            )
        return value

    defaults = family.default_dimensions
    head_count = read_dimension(
        "num_attention_heads", "attention.head_count", "n_head", default=defaults.get("head_count")
    )
    value_head_count = read_dimension("linear_num_value_heads", "ssm.time_step_rank", default=0)
    read_dimension(*_LAYER_COUNT_KEYS)  # Only validates: `get_layer_count` accepts any value.
    return ModelDimensions(
        layer_count=get_layer_count(model),
        head_count=head_count,
        key_value_head_count=read_dimension(
            "num_key_value_heads",
            "attention.head_count_kv",
            default=defaults.get("key_value_head_count", head_count),
        ),
        linear_key_head_count=read_dimension("linear_num_key_heads", "ssm.group_count", default=0),
        linear_value_head_count=value_head_count,
        linear_key_head_dim=read_dimension("linear_key_head_dim", "ssm.state_size", default=0),
        # A GGUF stores the total, and config.json the dimension of one head.
        linear_value_dim=read_dimension("linear_value_head_dim", "ssm.inner_size", default=0)
        * (1 if model.format == "gguf" else value_head_count),
    )
