"""`generate --rules`: generate completions under the control of a rule file."""

import codecs
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.opening import Source, open_model
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.recipes.fitted import RuleNet, hash_weights, load_rules
from finecut.recipes.program import Program
from finecut.recipes.steering import Event, RuleHook
from finecut.recipes.text_signals import ends_with_thinking_tag
from finecut.runtime.decoding import Rewind
from finecut.runtime.engine import Engine
from finecut.runtime.generation import (
    DEFAULT_SETTINGS,
    Generation,
    Settings,
    generate_with_engine,
    load_generation_engine,
)
from finecut.runtime.loading import load_tokenizer
from finecut.runtime.prompts.prompt import Prompt, PromptSource, to_prompts
from finecut.runtime.ranks import SINGLE_PROCESS, Ranks
from finecut.runtime.tokenization.chat_template import ChatStyle
from finecut.runtime.tokenization.tokenizer import Tokenizer

REWINDS_PER_TOKEN = 8
"""A completion may rewind this many times `max_tokens`, which bounds its cost."""


def generate_with_rules(
    source: Source,
    rules: RuleNet | Path | str,
    prompts: PromptSource,
    settings: Settings = DEFAULT_SETTINGS,
    *,
    stream: Callable[[str], None] | None = None,
    progress: Progress = ignore_progress,
    ranks: Ranks = SINGLE_PROCESS,
) -> Generation:
    """Generate a completion for each prompt, steered by rules. The weights do not change.

    Args:
        source: The model, as a path, a hub id or an open checkpoint.
        rules: The path of a rule file or a fitted file, or the result of `load_rules`.
        prompts: Strings, dicts, `Prompt` objects or the `Path` of a prompt file.
        settings: The length limit, sampling, chat style and batch size.
        stream: For a single prompt, a callback that receives the text as it is generated. If the
            rules can rewind, it receives the whole text at the end.
        progress: The progress callback.
        ranks: The processes that share the work, from `join_ranks`.

    Returns:
        The completions, each with an event wherever a rule changed it.

    Raises:
        FinecutError: If the rules are invalid, need fitting, were fitted on other weights or with
            another chat style, or are incompatible with the model, or if the model cannot be run.
    """
    net = rules if isinstance(rules, RuleNet) else load_rules(Path(rules))
    net.check_fitted()
    model, prompt_list = open_model(source), to_prompts(prompts)
    program = compile_program(net, load_tokenizer(model), settings.style)
    rank_inputs = net.rules.source, net.linear_probes, net.directions  # Must be equal on all ranks.
    with closing(
        load_generation_engine(model, prompt_list, settings, bool(stream), ranks, rank_inputs)
    ) as engine:
        return generate_with_program(
            engine, program, prompt_list, settings, stream=stream, progress=progress, ranks=ranks
        )


def compile_program(net: RuleNet, tokenizer: Tokenizer, style: ChatStyle) -> Program:
    """Compile rules for the model of `tokenizer`. Reject rules that were fitted on another."""
    net.check_fitted()
    model, path, binding = tokenizer.model, net.rules.path, net.binding
    if binding and binding.weights != hash_weights(model):
        raise FinecutError(
            f"{path} was fitted on {binding.model}, and {model.name} has different weights. "
            f"Run `finecut rules fit` on {model.name}."
        )
    if binding and net.rules.conditions and binding.style != style:
        raise FinecutError(
            f"The prompt conditions of {path} were fitted with {binding.style}, got {style}. "
            "Use the same `raw` and `thinking` for fitting and generation."
        )
    return Program(net, tokenizer)


def generate_with_program(
    engine: Engine,
    program: Program,
    prompts: Sequence[Prompt],
    settings: Settings = DEFAULT_SETTINGS,
    *,
    stream: Callable[[str], None] | None = None,
    progress: Progress = ignore_progress,
    ranks: Ranks = SINGLE_PROCESS,
) -> Generation:
    """Run `generate_with_rules` with a loaded engine and compiled rules."""
    tokenizer, style, prompts = engine.tokenizer, settings.style, to_prompts(prompts)
    hooks = [
        _StreamingRuleHook(
            program,
            prompt_length=len(tokenizer.encode_prompt(prompt, style)),
            starts_in_thinking=ends_with_thinking_tag(tokenizer.render(prompt, style)),
            max_rewinds=REWINDS_PER_TOKEN * settings.max_tokens,
            stream=stream,
        )
        for prompt in prompts
    ]
    result = generate_with_engine(
        engine, prompts, settings, hooks=hooks, progress=progress, ranks=ranks
    )
    finished = ranks.all_gather([hook.finish() for hook in ranks.get_shard(hooks)], list, tuple)
    outputs = (
        replace(output, text=text, events=tuple(events))
        for output, (text, events) in zip(result.outputs, finished, strict=True)
    )
    return replace(result, outputs=tuple(outputs))


class _StreamingRuleHook(RuleHook):
    def __init__(
        self,
        program: Program,
        prompt_length: int,
        starts_in_thinking: bool,
        max_rewinds: int,
        stream: Callable[[str], None] | None,
    ) -> None:
        super().__init__(program, prompt_length, starts_in_thinking, max_rewinds)
        self._stream = stream
        self._streamed_byte_count = 0

    def after(self, tokens: Sequence[int]) -> Rewind | None:
        rewind = super().after(tokens)
        if not self._program.can_rewind:  # A rewind could not retract streamed text.
            self._flush(final=False)
        return rewind

    def finish(self) -> tuple[str, list[Event]]:
        """Flush the stream, and return the output text and the events."""
        self._flush(final=True)
        return self.output_text.data.decode(errors="replace"), list(self.events)

    def _flush(self, final: bool) -> None:
        if self._stream:
            pending = self.output_text.data[self._streamed_byte_count :]
            text, byte_count = codecs.utf_8_decode(pending, "replace", final)
            self._streamed_byte_count += byte_count
            self._stream(text)
