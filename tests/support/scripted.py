"""An engine whose likeliest answers are given as text, for rules that need text with a meaning."""

import zlib
from contextlib import contextmanager

import numpy as np

from finecut.formats.opening import open_model
from finecut.runtime.loading import load_tokenizer
from tests.support import tiny


class ScriptedEngine:
    """`script(prompt, answer so far)` gives the ways to go on, best first; "" stops.

    A hidden state is a code of the last two tokens and of the script's next few bytes, with noise.
    """

    name = "script"

    def __init__(self, folder, script, trims=True):
        self.model = open_model(folder)
        self.tokenizer = load_tokenizer(self.model)
        self._script, self._trims, self._lanes = script, trims, {}

    @contextmanager
    def open_batch(self, count, length):
        yield self

    def start(self, lane, tokens, taps):
        self._lanes[lane] = list(tokens)
        return self._output(tokens)

    def step(self, tokens):
        for lane, token in tokens.items():
            self._lanes[lane].append(token)
        return {lane: self._output(self._lanes[lane]) for lane in tokens}

    def trim(self, lane, length):
        if self._trims:
            del self._lanes[lane][length:]
        return self._trims

    def compute_hidden_states(self, tokens):
        return np.array([self._output(tokens[: n + 1])[0] for n in range(len(tokens))])

    def supports_two_passes(self):
        return False

    def close(self):
        pass

    def _output(self, tokens):
        text = b"".join(map(self.tokenizer.get_token_bytes, tokens))
        prompt, _, answer = text.partition(b"<|im_end|>\n<|im_start|>assistant\n")
        ways = self._script(prompt.partition(b"\n")[2].decode(errors="ignore"), answer)
        logits = np.full(self.model.token_row_count, -30, np.float32)
        logits[2] = -20
        for rank, way in reversed(list(enumerate(ways))):
            logits[self._first_token(way)] = -rank
        ahead = ways[0][:2] if ways else b""
        return _code(answer[-3:]) + _code(b">" + ahead) + 0.2 * _code(text), logits

    def _first_token(self, way):
        pieces = self.model.vocabulary.tokens
        fitting = (token for token, piece in enumerate(pieces) if piece and way.startswith(piece))
        return max(fitting, key=lambda token: len(pieces[token]), default=2)


def _code(content):
    return (
        np.random.default_rng(zlib.crc32(content)).normal(size=tiny.HIDDEN_SIZE).astype(np.float32)
    )


def one_of(*answers):
    """A script that follows the first of these answers that it still can."""
    whole = [answer.encode() for answer in answers]
    return lambda _, so_far: [each[len(so_far) :] for each in whole if each.startswith(so_far)]


def echo(*endings):
    """A script that repeats its prompt, and reads past these endings if they are put in."""

    def script(prompt, so_far):
        for ending in endings:
            so_far = so_far.replace(ending.encode(), b"")
        return one_of(prompt)(prompt, so_far)

    return script
