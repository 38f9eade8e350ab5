"""Built-in, model-written calibration inputs that represent a model's typical use."""

from importlib.resources import files

from finecut.formats.errors import FinecutError
from finecut.runtime.prompts.prompt import Prompt, load_builtin_prompts
from finecut.runtime.tokenization.tokenizer import Tokenizer
from finecut.runtime.validation import get_context_length
from finecut.surgery.find.contrastive_examples import MAX_BATCH_POSITIONS


def load_calibration_prompts() -> list[Prompt]:
    """Return the built-in prompts: short requests on varied topics."""
    return load_builtin_prompts("finecut.surgery")


def build_calibration_windows(tokenizer: Tokenizer, text: str | None) -> list[list[int]]:
    """Tokenize `text`, or the built-in text if it is None, into windows that fit one batch."""
    if text is None:
        text = (files("finecut.surgery") / "data/ordinary.txt").read_text("utf-8")
    if not text.strip():
        raise FinecutError(
            "`text` is empty. Give calibration text, or omit it for the built-in one."
        )
    context_length = get_context_length(tokenizer.model) or MAX_BATCH_POSITIONS
    return list(tokenizer.encode_windows(text, min(MAX_BATCH_POSITIONS, context_length)))
