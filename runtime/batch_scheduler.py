"""Run one batch, or two concurrent batches that each have half of the thread budget."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby, zip_longest

from finecut.runtime.engine import Batch, Engine, ForwardHook, StepOutput, should_run_two_passes
from finecut.runtime.resources import get_thread_count
from finecut.runtime.thread_budget import (
    ROW_BLOCK,
    parallel_map,
    use_deterministic_mode,
    use_row_invariant_mode,
    use_threads,
)

PrefillRequest = tuple[Sequence[int], Mapping[int, ForwardHook]]
"""A prompt's token ids, and its forward hooks by layer index."""


class BatchScheduler:
    """Numbers the slots of several batches consecutively. Each step has the shape of one batch."""

    def __init__(self, batches: Sequence[Batch], batch_size: int) -> None:
        self._batches, self._batch_size = batches, batch_size
        self.slot_count = len(batches) * batch_size

    def start(self, requests: Mapping[int, PrefillRequest]) -> dict[int, StepOutput]:
        """Prefill the given slots, one slot of each batch at a time."""
        groups = groupby(sorted(requests), lambda slot: slot // self._batch_size)
        queues = [list(slots) for _, slots in groups]
        outputs: dict[int, StepOutput] = {}
        for slots in zip_longest(*queues):
            concurrent_requests = {slot: requests[slot] for slot in slots if slot is not None}
            outputs |= self._map_batches(_prefill_slots, concurrent_requests)
        return outputs

    def step(self, tokens: Mapping[int, int]) -> dict[int, StepOutput]:
        with use_row_invariant_mode():
            return self._map_batches(lambda batch, batch_tokens: batch.step(batch_tokens), tokens)

    def trim(self, slot: int, length: int) -> bool:
        return self._batches[slot // self._batch_size].trim(slot % self._batch_size, length)

    def _map_batches[Input](
        self,
        function: Callable[[Batch, dict[int, Input]], dict[int, StepOutput]],
        inputs: Mapping[int, Input],
    ) -> dict[int, StepOutput]:
        """Call `function` on each batch that has inputs, with slot indices local to that batch."""

        def run_batch(batch_index: int) -> dict[int, StepOutput]:
            offset = batch_index * self._batch_size
            batch_inputs = {
                slot: inputs[offset + slot]
                for slot in range(self._batch_size)
                if offset + slot in inputs
            }
            outputs = function(self._batches[batch_index], batch_inputs)
            return {offset + slot: output for slot, output in outputs.items()}

        batch_indices = sorted({slot // self._batch_size for slot in inputs})
        results = parallel_map(run_batch, batch_indices)
        return {slot: output for outputs in results for slot, output in outputs.items()}


def _prefill_slots(batch: Batch, requests: Mapping[int, PrefillRequest]) -> dict[int, StepOutput]:
    return {slot: batch.start(slot, *request) for slot, request in requests.items()}


@contextmanager
def open_batch_scheduler(
    engine: Engine, batch_size: int, max_length: int, prompt_count: int
) -> Iterator[BatchScheduler]:
    """Allocate slots to decode `prompt_count` sequences, `batch_size` of them in each step."""
    # BLAS kernels process rows in blocks, and round a partial block differently.
    padded_size = min(1 << (batch_size - 1).bit_length(), -(-batch_size // ROW_BLOCK) * ROW_BLOCK)
    with ExitStack() as stack:
        batches = [stack.enter_context(engine.open_batch(padded_size, max_length))]
        if batch_size == 1:
            # Matmuls this small gain only from the libraries' own threads, whose count affects
            # rounding. A rank therefore uses the same thread count as a single process.
            stack.enter_context(use_threads(get_thread_count()))
        else:
            stack.enter_context(use_deterministic_mode())
            cached_token_count = padded_size * max_length
            if prompt_count > batch_size and should_run_two_passes(engine, cached_token_count):
                batches.append(stack.enter_context(engine.open_batch(padded_size, max_length)))
        yield BatchScheduler(batches, batch_size)
