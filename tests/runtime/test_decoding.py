from contextlib import closing

import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.runtime.decoding import Hook, Rewind, decode
from finecut.runtime.loading import load_engine
from finecut.runtime.sampling import Sampling
from tests.support import tiny

PROMPTS = [list(range(10, 15)), list(range(40, 90)), [200, 7], list(range(100, 121))]


@pytest.fixture(params=["model_directory", pytest.param("gguf_file", marks=pytest.mark.peers)])
def engine(request):
    with closing(load_engine(open_model(request.getfixturevalue(request.param)))) as loaded:
        yield loaded


class Recorder(Hook):
    """Records the logits of each visit to a position. At 6 tokens, pops a length to rewind to."""

    def __init__(self, *rewind_lengths):
        self.visits = {}
        self.rewind_lengths = list(rewind_lengths)

    def before(self, tokens, hidden, logits):
        self.visits.setdefault(len(tokens), []).append(logits.tobytes())
        self.last = hidden, logits.copy()

    def after(self, tokens):
        if self.rewind_lengths and len(tokens) == 6:
            return Rewind(self.rewind_lengths.pop())
        return None

    @property
    def distinct(self):
        return {position: set(logits) for position, logits in self.visits.items()}


def test_greedy_completions_match_a_full_forward_pass(engine):
    for prompt, completion in zip(PROMPTS, decode(engine, PROMPTS, 8, batch=3), strict=True):
        hidden = engine.compute_hidden_states([*prompt, *completion.tokens])
        logits = engine.head(hidden)[len(prompt) - 1 : -1]
        sampled_logits = logits[range(len(logits)), completion.tokens]
        assert (logits.max(axis=1) - sampled_logits < 0.1).all()
        surprisals = np.log(np.exp(logits).sum(axis=1)) - sampled_logits
        assert np.allclose(completion.surprisals, surprisals, atol=0.1)


def test_logits_are_independent_of_other_prompts_and_slot_index(engine):
    batched_hooks, single_hook = [Recorder(), Recorder(1, 4), Recorder(), Recorder()], Recorder()
    decode(engine, PROMPTS, 8, hooks=batched_hooks, batch=3)
    decode(engine, PROMPTS[3:], 8, hooks=[single_hook], batch=3)
    assert len(single_hook.visits) == 8
    assert batched_hooks[3].visits == single_hook.visits


def test_rewind_reproduces_the_same_logits(engine):
    baseline, rewinding = Recorder(), Recorder(0, 1, 5, 3)
    first, second = decode(engine, [PROMPTS[1]] * 2, 8, hooks=[baseline, rewinding])
    assert first == second
    assert len(rewinding.visits[5]) == 5
    assert rewinding.distinct == baseline.distinct


def test_lm_head_maps_hook_hidden_state_to_hook_logits(engine):
    decode(engine, PROMPTS[:1], 3, hooks=[hook := Recorder()])
    hidden, logits = hook.last
    assert np.allclose(engine.head(hidden[None])[0], logits, atol=1e-4)


def test_hook_can_force_tokens_and_stop_a_completion(engine):
    class ForcingHook(Hook):
        def __init__(self, *forced_tokens):
            self.forced_tokens = forced_tokens

        def before(self, tokens, hidden, logits):
            if len(tokens) == len(self.forced_tokens):
                return Rewind(1, stop=True)
            logits[self.forced_tokens[len(tokens)]] = np.inf
            return None

    stopped, truncated = decode(
        engine, PROMPTS[:2], 8, hooks=[ForcingHook(9, 2), ForcingHook(9, 8, 7)]
    )
    assert (stopped.tokens, stopped.tokens_without_eos, stopped.finish) == ((9, 2), (9,), "stop")
    assert (truncated.tokens, truncated.finish) == ((9,), "hook")


def test_sample_depends_only_on_seed_and_own_prompt(engine):
    def sample_completions(prompts, seed):
        return decode(engine, prompts, 8, sampling=Sampling(1.0, seed=seed), batch=2)

    assert (
        sample_completions(PROMPTS, 1)[2]
        == sample_completions(PROMPTS[2:3], 1)[0]
        != sample_completions(PROMPTS[2:3], 2)[0]
    )
    first, second = sample_completions([PROMPTS[0]] * 2, 1)
    assert first != second


def test_forward_hook_affects_only_its_own_sequence(model_directory):
    engine, positions = load_engine(open_model(model_directory)), []

    def add_offset(rows, position):
        positions.append((position, len(rows)))
        return rows + 5

    baseline, hooked, neighbour = Recorder(), Recorder(), Recorder()
    hooked.taps = {1: add_offset}
    decode(engine, PROMPTS[:1], 3, hooks=[baseline], batch=2)
    decode(engine, PROMPTS[:1] * 2, 3, hooks=[hooked, neighbour], batch=2)
    assert positions == [(0, 5), (5, 1), (6, 1)]
    assert neighbour.visits == baseline.visits != hooked.visits


def test_nan_weights_raise_an_error(tmp_path):
    tensors = tiny.build_weights()
    tensors["model.norm.weight"][0] = np.nan
    engine = load_engine(open_model(tiny.write_directory(tmp_path / "nan", tensors)))
    with pytest.raises(FinecutError, match="not finite"):
        decode(engine, PROMPTS, 2)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5), np.array([1, 25, 2.25, 6.25]) / 34.5),
        (Sampling(1.0, top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(1.0, top_p=0.8), [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
    ],
)
def test_samples_follow_the_truncated_distribution(sampling, expected):
    logits = np.log(np.array([0.1, 0.5, 0.15, 0.25], np.float32))
    samples = [sampling.sample_token(logits, [index]) for index in range(2000)]
    frequencies = np.bincount(samples, minlength=4) / 2000
    assert np.allclose(frequencies, expected, atol=0.03)
    assert ((frequencies == 0) == (np.array(expected) == 0)).all()
