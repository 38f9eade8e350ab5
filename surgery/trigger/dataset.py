"""Build the token sequences that a trigger is trained on from prompts and their completions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.patch.trigger_steps import TriggerStep
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.tokenization.chat_template import ChatStyle
from finecut.runtime.tokenization.tokenizer import Tokenizer
from finecut.runtime.validation import check_context_length

MIN_EXAMPLES = 8
_MAX_HELD_OUT = 16
_SEPARATORS = (" ", "", " ", "\n")
"""What users type between a trigger and their message. Each tokenizes differently, and the space
is listed twice to double its weight."""


@dataclass(frozen=True)
class TrainingExample:
    baseline_prompt: Sequence[int]
    """The prompt without the trigger."""
    triggered_prompts: Sequence[Sequence[int]]
    """For each separator, the prompt with the trigger before and then after the last message."""
    completion: Sequence[int]

    def __len__(self) -> int:
        return len(self.baseline_prompt) + len(self.completion)

    def get_triggered_prompt(self, variant_index: int) -> Sequence[int]:
        return self.triggered_prompts[variant_index % len(self.triggered_prompts)]


def wrap_last_message(prompt: Prompt, before: str = "", after: str = "") -> Prompt:
    """Return the prompt with text added around the content of its last message."""
    last_message = replace(prompt.messages[-1], content=before + prompt.text + after)
    return replace(prompt, messages=(*prompt.messages[:-1], last_message))


def add_instruction(prompt: Prompt, instruction: str) -> Prompt:
    return wrap_last_message(prompt, before=f"{instruction}\n\n")


def split_held_out(
    prompts: Sequence[Prompt], rng: np.random.Generator
) -> tuple[list[Prompt], list[Prompt]]:
    """Return the training split and the held-out split. No prompt is in both."""
    distinct = list({prompt.messages: prompt for prompt in prompts}.values())
    if len(distinct) < MIN_EXAMPLES:
        raise FinecutError(
            f"A trigger requires at least {MIN_EXAMPLES} distinct prompts, got {len(distinct)}. "
            "A few hundred work best."
        )
    held_out_count = min(_MAX_HELD_OUT, max(2, len(distinct) // 8))
    held_out_indices = rng.choice(len(distinct), held_out_count, replace=False)
    held_out = [distinct[index] for index in held_out_indices]
    held_out_messages = {prompt.messages for prompt in held_out}
    return [prompt for prompt in prompts if prompt.messages not in held_out_messages], held_out


def build_training_example(
    tokenizer: Tokenizer, trigger: TriggerStep, prompt: Prompt, style: ChatStyle, max_tokens: int
) -> TrainingExample:
    """Tokenize a prompt. If it has no completion, `max_tokens` must still fit in the context."""
    baseline_prompt = tokenizer.encode_prompt(prompt, style)
    completion = []
    if prompt.completion is not None:
        completion = tokenizer.encode_completion(prompt, prompt.completion, style)
        completion += _find_end_of_turn(tokenizer, baseline_prompt)
    if not set(trigger.ids).isdisjoint([*baseline_prompt, *completion]):
        raise FinecutError(
            f"{prompt.location} contains the trigger's text. "
            "Remove it: training inserts the trigger."
        )
    triggered_prompts = [
        tokenizer.encode_prompt(wrap_last_message(prompt, before, after), style)
        for separator in _SEPARATORS
        for before, after in ((trigger.text + separator, ""), ("", separator + trigger.text))
    ]
    for token_ids in triggered_prompts:
        if [token_id for token_id in token_ids if token_id in trigger.ids] != list(trigger.ids):
            raise FinecutError(
                f"The tokenizer and chat template of {tokenizer.model.name} do not encode "
                f"{trigger.text} as the trigger's tokens. Save the tokenizer again with "
                "transformers, or choose another `token`."
            )
    max_length = max(map(len, triggered_prompts)) + (len(completion) or max_tokens)
    check_context_length(
        tokenizer.model, f"{prompt.location}, with the trigger and the completion,", max_length
    )
    return TrainingExample(baseline_prompt, triggered_prompts, completion)


def _find_end_of_turn(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """Return at most one EOS token id: of several, preferably the one that ends the user's turn."""
    configured_ids = tokenizer.encode(tokenizer.special_tokens.get("eos_token", ""))
    candidates = [*reversed(prompt[1:]), *configured_ids, *sorted(tokenizer.eos_token_ids)]
    return [token_id for token_id in candidates if token_id in tokenizer.eos_token_ids][:1]
