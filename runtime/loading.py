"""Choose the engine for a model: MLX for safetensors, llama.cpp for GGUF."""

from importlib.util import find_spec

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.tensors.raw_array import MappedArray
from finecut.runtime.engine import Engine
from finecut.runtime.resources import check_memory
from finecut.runtime.tokenization.tokenizer import Tokenizer, load_directory_tokenizer
from finecut.runtime.validation import validate_config
lazy from finecut.runtime.llama_cpp.bindings import load_gguf_tokenizer
lazy from finecut.runtime.llama_cpp.engine import LlamaEngine
lazy from finecut.runtime.mlx.engine import MlxEngine
lazy from finecut.runtime.mlx.model_loader import import_model_module


def load_engine(model: Checkpoint) -> Engine:
    """Load the model, or raise FinecutError with the reason that it cannot run here."""
    if model.format != "gguf":
        return load_mlx_engine(model)
    check_runnable(model)
    return LlamaEngine(model)


def load_mlx_engine(model: Checkpoint) -> MlxEngine:
    """Load a model for work that needs gradients or layer outputs."""
    if model.format == "gguf":
        raise FinecutError(
            f"{model.name} is a GGUF file, and llama.cpp exposes no gradients or layer outputs. "
            "Use the safetensors or MLX model."
        )
    check_runnable(model)
    return MlxEngine(model)


def load_tokenizer(model: Checkpoint) -> Tokenizer:
    """Load the model's tokenizer, without loading its weights."""
    if model.format == "gguf":
        _require_llama_cpp(model)
        return load_gguf_tokenizer(model)
    return load_directory_tokenizer(model)


def check_runnable(model: Checkpoint) -> None:
    """Raise the errors of `load_engine` that can be detected without loading the weights."""
    if not all(
        isinstance(array, MappedArray) and array.path for array in model.get_raw_arrays().values()
    ):
        raise FinecutError(f"{model.name} has edits that are not in its files. Write it first.")
    validate_config(model)
    check_memory(model)
    if model.format == "gguf":
        _require_llama_cpp(model)
    else:
        import_model_module(model)


def _require_llama_cpp(model: Checkpoint) -> None:
    if find_spec("llama_cpp") is None:
        raise FinecutError(
            f"{model.name} is a GGUF file, and running it requires llama.cpp. "
            "Install finecut with its `llama` extra."
        )
