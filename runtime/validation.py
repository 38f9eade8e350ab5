"""Validate a model's config, and sequence lengths against its context length."""

from finecut.formats.architectures import get_text_config_value
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError

_CONTEXT_LENGTH_KEYS = ("context_length", "max_position_embeddings", "n_positions")
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_CONFIG_BOUNDS = {
    **dict.fromkeys(_LAYER_COUNT_KEYS, (0, 4096)),
    **dict.fromkeys(("rope_theta", "rotary_emb_base"), (1, 10**15)),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), (0, 1)),
}


def validate_config(model: Checkpoint) -> None:
    """Reject config values that would make an engine hang on loading, or give wrong logits."""
    for name, tensor in model.tensors.items():
        if (
            tensor.encoding.name == "U32"
            and name.removesuffix("weight") + "scales" in model.tensors
        ):
            raise FinecutError(
                f"{model.path} contains {name} quantized in a way that its config.json does not "
                "describe. Check that its config.json belongs to its weights."
            )
    for key, value in model.config.items():
        name = key.removeprefix("text_config.").removeprefix("rope_parameters.")
        if value is not None and (bounds := _CONFIG_BOUNDS.get(name)):
            numbers = value if isinstance(value, list) and value else [value]
            if not all(type(n) in (int, float) and bounds[0] <= n <= bounds[1] for n in numbers):
                raise FinecutError(
                    f"{model.path} has {value!r} for the config key {key}, which must be a number "
                    f"from {bounds[0]:,} to {bounds[1]:,}. Download the model again."
                )


def get_numeric_config_value(model: Checkpoint, *names: str) -> float | None:
    """Return the result of `get_text_config_value` if it is a number, else None."""
    value = get_text_config_value(model, *names)
    return value if isinstance(value, int | float) else None


def get_context_length(model: Checkpoint) -> int | None:
    """Return the model's context length, or None if it has none, as in recurrent models."""
    length = get_numeric_config_value(model, *_CONTEXT_LENGTH_KEYS)
    return int(length) if length else None


def check_context_length(
    model: Checkpoint, subject: str, token_count: int, new_token_count: int = 0
) -> None:
    """Reject a sequence that exceeds the context length after `new_token_count` more tokens.

    `subject` names the sequence in the error message.
    """
    context_length = get_context_length(model)
    if context_length is None or token_count + new_token_count <= context_length:
        return
    if token_count < context_length:
        detail = f" plus {new_token_count:,} to generate"
        remedy = "Shorten it, or lower `max_tokens`"
    else:
        detail, remedy = "", "Shorten it"
    raise FinecutError(
        f"{subject} has {token_count:,} tokens{detail}, but the context length of {model.name} "
        f"is {context_length:,}. {remedy}."
    )
