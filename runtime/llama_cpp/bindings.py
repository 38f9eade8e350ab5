"""llama.cpp's C interface, with Python owning the memory and errors raised as FinecutError."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import PYFUNCTYPE, byref, c_char_p, c_int64, c_size_t, c_void_p
from functools import lru_cache
from threading import BoundedSemaphore
from typing import Any

import llama_cpp as llama
import numpy as np

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.parallel import call_on_pool_thread
from finecut.formats.support.process_state import SharedOverride
from finecut.runtime.thread_budget import get_thread_budget
from finecut.runtime.tokenization.tokenizer import Tokenizer

BatchEntry = tuple[int, int, int]
"""A token id, its sequence index and its position."""

MAX_BATCH_TOKENS = 256
_MAX_CONCURRENT_CALLS = 2
_LOG_LEVEL_ERROR = 4
_logged_errors: deque[str] = deque(maxlen=3)


def _record_log_message(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _logged_errors.append(text.decode(errors="replace").partition(": ")[2].strip())


_log_callback = llama.llama_log_callback(_record_log_message)


@contextmanager
def _redirect_log() -> Iterator[None]:
    """llama.cpp has one log callback for the whole process, and the caller may have set it."""
    callback, user_data = c_void_p(), c_void_p()
    _get_log(byref(callback), byref(user_data))
    _set_log(_log_callback, None)
    try:
        yield
    finally:
        _set_log(callback, user_data)


_captured_log = SharedOverride(_redirect_log)
_call_limit = BoundedSemaphore(_MAX_CONCURRENT_CALLS)


def _run_blocking_call(function: Any, *arguments: Any) -> Any:
    """Run a long call off the main thread, where a ctypes callback would swallow Ctrl-C."""

    def call_function() -> Any:
        with _call_limit:
            return function(*arguments)

    _logged_errors.clear()
    with _captured_log:
        return call_on_pool_thread(call_function)


def bind_c_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    """Bind a C function that llama-cpp-python loads but does not bind. Calls hold the GIL."""
    return PYFUNCTYPE(result_type, *argument_types)((name, llama.llama_cpp._lib))


_get_node_name = bind_c_function("ggml_get_name", c_char_p, c_void_p)
_get_node_size = bind_c_function("ggml_nelements", c_int64, c_void_p)
_copy_node = bind_c_function(
    "ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t
)
_get_log = bind_c_function("llama_log_get", None, c_void_p, c_void_p)
_set_log = bind_c_function("llama_log_set", None, c_void_p, c_void_p)

with _captured_log:
    llama.llama_backend_init()


def _build_llama_error(model: Checkpoint, action: str, remedy: str) -> FinecutError:
    cause = _logged_errors[0] if _logged_errors else "it logged no error"
    return FinecutError(f"llama.cpp cannot {action} {model.name}: {cause[:300]}. {remedy}.")


class LlamaModel:
    """A GGUF file that llama.cpp has loaded."""

    def __init__(self, model: Checkpoint, vocabulary_only: bool = False) -> None:
        self.model = model
        options = llama.llama_model_default_params()
        options.vocab_only = vocabulary_only
        self.handle = _run_blocking_call(
            llama.llama_model_load_from_file, bytes(model.path), options
        )
        if not self.handle:
            raise _build_llama_error(
                model, "load", "Convert the model again, or update llama-cpp-python"
            )
        self.close = weakref.finalize(self, llama.llama_model_free, self.handle)
        self._vocabulary = llama.llama_model_get_vocab(self.handle)
        self.hidden_size: int = llama.llama_model_n_embd_out(self.handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self._vocabulary)

    def build_tokenizer(self) -> Tokenizer:
        if llama.llama_vocab_type(self._vocabulary) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise FinecutError(
                f"{self.model.name} contains no tokenizer. "
                "Convert it again from a directory that has one."
            )
        id_getters = {"bos_token": llama.llama_vocab_bos, "eos_token": llama.llama_vocab_eos}
        special_tokens = {
            name: llama.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace")
            for name, get_token_id in id_getters.items()
            if (token := get_token_id(self._vocabulary)) >= 0
        }
        vocabulary = self.model.vocabulary
        # llama.cpp also recognizes common end-of-turn tokens by their text.
        eos_token_ids = vocabulary.eos_token_ids | {
            token
            for token in vocabulary.structural_ids
            if llama.llama_vocab_is_eog(self._vocabulary, token)
        }
        template = str(self.model.config.get("tokenizer.chat_template", ""))
        return Tokenizer(self.model, self._tokenize, eos_token_ids, template, special_tokens)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        data = text.encode()
        # At worst each byte is a token, and SentencePiece encodes a space as three bytes.
        capacity = 3 * len(data) + 16
        tokens = (llama.llama_token * capacity)()
        count = llama.llama_tokenize(
            self._vocabulary, data, len(data), tokens, capacity, add_special_tokens, True
        )
        return list(tokens[:count])


@lru_cache(maxsize=1)
def load_gguf_tokenizer(model: Checkpoint) -> Tokenizer:
    """Load a separate copy of the vocabulary, so that the tokenizer outlives any engine."""
    return LlamaModel(model, vocabulary_only=True).build_tokenizer()


class LlamaContext:
    """The caches for `sequence_count` sequences of up to `max_length` tokens each."""

    def __init__(self, weights: LlamaModel, sequence_count: int, max_length: int) -> None:
        self._weights = weights
        self.max_length = max_length
        self._capture = _HiddenStateCallback()
        options = llama.llama_context_default_params()
        options.n_seq_max, options.kv_unified = sequence_count, False
        options.n_ctx = sequence_count * -(-max_length // 256) * 256
        options.n_batch = options.n_ubatch = max(MAX_BATCH_TOKENS, sequence_count)
        options.swa_full = True  # A sliding-window cache must support rewinds.
        options.cb_eval = self._callback = llama.ggml_backend_sched_eval_callback(self._capture)
        self._handle = _run_blocking_call(llama.llama_init_from_model, weights.handle, options)
        if not self._handle:
            raise _build_llama_error(
                weights.model, "allocate a cache for", "Lower `batch` or the sequence length"
            )
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._memory = llama.llama_get_memory(self._handle)
        self.close = weakref.finalize(self, _free_context, self._handle, self._batch, weights)

    def truncate_sequence(self, sequence: int, start: int = 0) -> bool:
        """Evict positions from `start` on. A recurrent state supports only a `start` of 0."""
        with _captured_log:
            return bool(llama.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def compute_hidden_states(self, entries: Sequence[BatchEntry]) -> Floats:
        """Return the final hidden state of each entry, without running the LM head."""
        return self._decode_entries(entries, len(entries), run_lm_head=False)

    def compute_outputs(
        self, entries: Sequence[BatchEntry], output_count: int
    ) -> list[tuple[Floats, Floats]]:
        """Return the final hidden states and logits of the last `output_count` entries."""
        hidden = self._decode_entries(entries, output_count, run_lm_head=True)
        shape = (output_count, self._weights.vocabulary_size)
        logits = np.ctypeslib.as_array(llama.llama_get_logits(self._handle), shape).copy()
        return list(zip(hidden, logits, strict=True))

    def _decode_entries(
        self, entries: Sequence[BatchEntry], output_count: int, run_lm_head: bool
    ) -> Floats:
        batch, model = self._batch, self._weights.model
        batch.n_tokens = len(entries)
        for index, (token, sequence, position) in enumerate(entries):
            batch.token[index], batch.pos[index] = token, position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = index >= len(entries) - output_count
        self._capture.states, self._capture.run_lm_head = [], run_lm_head
        with _captured_log:
            llama.llama_set_n_threads(self._handle, get_thread_budget(), get_thread_budget())
        if _run_blocking_call(llama.llama_decode, self._handle, batch):
            raise _build_llama_error(model, "run", "Check that it runs in llama.cpp itself")
        if sum(map(len, self._capture.states)) != output_count * self._weights.hidden_size:
            raise FinecutError(
                f"llama.cpp exposes no final hidden state for {model.name}. "
                "Give a model that generates text."
            )
        return np.concatenate(self._capture.states).reshape(output_count, -1)


class _HiddenStateCallback:
    """Copies the final norm's output as ggml computes it, and can stop the graph there.

    llama.cpp's own embeddings mode always runs the LM head, and runs sequences one by one.
    """

    def __init__(self) -> None:
        self.states: list[Floats] = []
        self.run_lm_head = True

    def __call__(self, node: int, is_query: bool, _: object) -> bool:
        if is_query:
            return bool(_get_node_name(node) == b"result_norm")
        self.states.append(values := np.empty(_get_node_size(node), np.float32))
        _copy_node(node, values.ctypes.data, 0, values.nbytes)
        return self.run_lm_head


def _free_context(handle: Any, batch: Any, weights: LlamaModel) -> None:
    """`weights` is a parameter only to keep the model alive until the context is freed."""
    with _captured_log:
        llama.llama_free(handle)
    llama.llama_batch_free(batch)
