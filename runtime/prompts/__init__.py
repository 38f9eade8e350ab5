"""Read prompts and examples from files or Python values."""

lazy from finecut.runtime.prompts.prompt import Message, Prompt, PromptSource, read_prompts

__all__ = ["Message", "Prompt", "PromptSource", "read_prompts"]
