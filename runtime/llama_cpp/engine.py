"""Run GGUF files in llama.cpp."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import pairwise

import llama_cpp as llama
import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats
from finecut.runtime.engine import Batch, ForwardHook, StepOutput, should_run_two_passes
from finecut.runtime.llama_cpp.bindings import (
    MAX_BATCH_TOKENS,
    BatchEntry,
    LlamaContext,
    LlamaModel,
    load_gguf_tokenizer,
)
from finecut.runtime.llama_cpp.lm_head import load_gguf_head
from finecut.runtime.lm_head import LmHead, build_unknown_head_error
from finecut.runtime.thread_budget import parallel_map

_HEAD_TOLERANCE = 0.005
"""Relative to the largest logit. GPU rounding is within it, and a missing scale is far outside."""


class LlamaEngine:
    name = "llama.cpp"

    def __init__(self, model: Checkpoint) -> None:
        self.model = model
        self.tokenizer = load_gguf_tokenizer(model)
        self._weights = LlamaModel(model)
        self._contexts: list[LlamaContext] = []

    @cached_property
    def head(self) -> LmHead:
        """A NumPy LM head, checked against llama.cpp's, which cannot run on saved hidden states."""
        head = load_gguf_head(self.model)
        with self.open_batch(1, 2) as batch:
            hidden, expected = batch.start(0, [self._weights.vocabulary_size // 2], {})
        logits = head(hidden[None])[0]
        # The median, since some architectures force a few logits to minus infinity.
        if np.median(np.abs(logits - expected)) > _HEAD_TOLERANCE * np.abs(logits).max():
            raise build_unknown_head_error(self.model)
        return head

    def compute_hidden_states(self, tokens: Sequence[int]) -> Floats:
        return self.compute_hidden_states_batch([tokens])[0]

    def compute_hidden_states_batch(self, sequences: Sequence[Sequence[int]]) -> list[Floats]:
        max_length = max(map(len, sequences))
        worker_count = 2 if len(sequences) > 1 and should_run_two_passes(self, max_length) else 1
        if len(self._contexts) != worker_count or self._contexts[0].max_length < max_length:
            self._contexts = []  # Free the old caches first.
            capacity = max(MAX_BATCH_TOKENS, 1 << (max_length - 1).bit_length())
            self._contexts = [LlamaContext(self._weights, 1, capacity) for _ in range(worker_count)]
        idle_contexts = list(self._contexts)

        def run_sequence(tokens: Sequence[int]) -> Floats:
            context = idle_contexts.pop()
            try:
                context.truncate_sequence(0)
                chunks = _split_prefill(0, tokens)
                return np.concatenate([context.compute_hidden_states(chunk) for chunk in chunks])
            finally:
                idle_contexts.append(context)

        return parallel_map(run_sequence, sequences, worker_count)

    @contextmanager
    def open_batch(self, slot_count: int, max_length: int) -> Iterator[Batch]:
        with closing(LlamaContext(self._weights, slot_count, max_length)) as context:
            yield _LlamaBatch(self.model, context, slot_count)

    def supports_two_passes(self) -> bool:
        return not llama.llama_supports_gpu_offload()

    def close(self) -> None:
        for context in self._contexts:
            context.close()
        self._weights.close()


def _split_prefill(slot: int, tokens: Sequence[int]) -> Iterator[list[BatchEntry]]:
    entries = [(token, slot, position) for position, token in enumerate(tokens)]
    # ggml partitions a single token's attention by thread count, which affects rounding, so the
    # last chunk has at least two tokens.
    starts = [
        min(start, max(len(entries) - 2, 0)) for start in range(0, len(entries), MAX_BATCH_TOKENS)
    ]
    for start, stop in pairwise([*starts, len(entries)]):
        yield entries[start:stop]


class _LlamaBatch:
    def __init__(self, model: Checkpoint, context: LlamaContext, slot_count: int) -> None:
        self._model = model
        self._context = context
        self._lengths = [0] * slot_count

    def start(
        self, slot: int, tokens: Sequence[int], forward_hooks: Mapping[int, ForwardHook]
    ) -> StepOutput:
        if forward_hooks:
            raise FinecutError(
                f"{self._model.name} is a GGUF file, and llama.cpp does not support forward hooks. "
                "Use the safetensors or MLX model."
            )
        self._context.truncate_sequence(slot)
        for chunk in _split_prefill(slot, tokens):
            (output,) = self._context.compute_outputs(chunk, 1)
        self._lengths[slot] = len(tokens)
        return output

    def step(self, tokens: Mapping[int, int]) -> dict[int, StepOutput]:
        slots = range(len(self._lengths))
        for slot in slots:
            if slot not in tokens:  # It gets a dummy token, to keep the batch's shape constant.
                self.trim(slot, 0)
        entries = [(tokens.get(slot, 0), slot, self._lengths[slot]) for slot in slots]
        outputs = self._context.compute_outputs(entries, len(entries))
        self._lengths = [length + 1 for length in self._lengths]
        return {slot: outputs[slot] for slot in tokens}

    def trim(self, slot: int, length: int) -> bool:
        self._lengths[slot] = length
        return self._context.truncate_sequence(slot, length)
