"""The effect of each action on a completion, with a scripted engine and with a tiny model."""

from contextlib import closing

import numpy as np
import pytest

from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions, save_directions
from finecut.formats.opening import open_model
from finecut.recipes.fitted import load_rules
from finecut.recipes.generation import compile_program, generate_with_program, generate_with_rules
from finecut.recipes.loops import LoopFinder
from finecut.recipes.steering import RuleHook
from finecut.runtime.decoding import Hook, decode
from finecut.runtime.generation import Settings, generate_with_engine
from finecut.runtime.loading import load_engine
from finecut.runtime.mlx.batch import MlxBatch
from finecut.runtime.prompts.prompt import to_prompts
from finecut.runtime.sampling import Sampling
from tests.support import tiny
from tests.support.scripted import ScriptedEngine, build_choice_script, build_echo_script

PROMPTS = ["Paris is", "The user asks", "日本語", "end"]


@pytest.fixture
def run_rules(tmp_path):
    def generate(engine, source, prompts=("go",), max_tokens=200, stream=None, **settings):
        (tmp_path / "r").write_text(source)
        settings = Settings(max_tokens, **settings)
        program = compile_program(load_rules(tmp_path / "r"), engine.tokenizer, settings.style)
        return generate_with_program(
            engine, program, to_prompts(prompts), settings, stream=stream
        ).outputs

    return generate


@pytest.fixture(params=["model_directory", pytest.param("gguf_file", marks=pytest.mark.peers)])
def engine(request):
    with closing(load_engine(open_model(request.getfixturevalue(request.param)))) as loaded:
        yield loaded


@pytest.fixture
def direction(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(tiny.LAYER_COUNT, tiny.HIDDEN_SIZE))
    save_directions(tmp_path / "d.npz", Directions("tiny", vectors))
    return vectors.astype(np.float32)


def list_event_kinds(output):
    return [event["kind"] for event in output.events]


SENTENCE_END_RULES = "in word: text /[a-z]/\nin stop: next /[.]/\nh1 end: all(word, stop)\n"


def test_insert_fires_on_exact_inputs_and_streams_the_same_text(model_directory, run_rules):
    engine, pieces = ScriptedEngine(model_directory, build_echo_script()), []
    (output,) = run_rules(
        engine, SENTENCE_END_RULES + 'insert ", yo": end', ["1. Hi. 😀 ok."], stream=pieces.append
    )
    assert output.text == "".join(pieces) == "1. Hi, yo. 😀 ok, yo."
    assert engine.tokenizer.decode(output.tokens) == "1. Hi. 😀 ok."
    assert len(pieces) > 5


def test_insert_can_end_a_completion_and_never_splits_a_character(model_directory, run_rules):
    source = 'in last: next /\\Z/\ninsert "!": last\ninsert "|": always'
    (output,) = run_rules(ScriptedEngine(model_directory, build_echo_script()), source, ["é龍"])
    assert output.text == "|é|龍!|"


def test_out_generates_its_whole_text_if_the_gain_suffices(model_directory, run_rules):
    engine = ScriptedEngine(model_directory, build_echo_script("わ!"))
    (strong,) = run_rules(engine, SENTENCE_END_RULES + "out わ!: 40*end", ["Hi. Ok."])
    (weak,) = run_rules(engine, SENTENCE_END_RULES + "out わ!: 4*end", ["Hi. Ok."])
    assert strong.text == "Hiわ!. Okわ!."
    assert (weak.text, weak.events) == ("Hi. Ok.", ())


def test_ban_overrides_out(model_directory, run_rules):
    (output,) = run_rules(
        ScriptedEngine(model_directory, build_echo_script()),
        SENTENCE_END_RULES + "out xy: 40*end\nban x",
        ["Hi."],
    )
    assert output.text == "Hi."


@pytest.mark.parametrize("word", ["Z", "的"], ids=["one token", "several"])
def test_conditional_ban_skips_thinking_blocks(model_directory, run_rules, word):
    thought = f"<think>{word}</think>"
    engine = ScriptedEngine(
        model_directory, build_choice_script(f"{thought}{word}", f"{thought}no")
    )
    (output,) = run_rules(engine, f"in think: thinking\nban {word}: !think")
    assert output.text == f"{thought}no"
    positions = [event["position"] for event in output.events]
    assert [engine.tokenizer.decode(output.tokens[:end]) for end in positions] == [thought]


def test_thinking_is_active_if_the_template_opens_it(model_directory, run_rules):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    tiny.edit_json(model_directory / "tokenizer_config.json", chat_template=template)
    engine = ScriptedEngine(model_directory, build_choice_script("<think>\nx</think>x"))
    source = 'in think: thinking\nin x: text /x/\nh1 both: all(think, x)\ninsert "!": both'
    assert run_rules(engine, source)[0].text == "x!</think>x"


def test_after_input_stays_active_once_its_text_occurs(model_directory, run_rules):
    source = 'in late: after "b."\ninsert "-": late'
    assert (
        run_rules(ScriptedEngine(model_directory, build_echo_script()), source, ["b+b.xy"])[0].text
        == "b+b.-x-y-"
    )


@pytest.mark.parametrize("can_trim", [True, False])
def test_phrase_is_banned_in_every_tokenization(model_directory, run_rules, can_trim):
    def list_all_tokenizations(prompt, prefix):
        continuations = build_choice_script("a Paris", "a Rome")(prompt, prefix)
        return (
            [continuations[0][:size] for size in (9, 4, 2, 1)] + continuations[1:]
            if continuations
            else []
        )

    engine = ScriptedEngine(model_directory, list_all_tokenizations, can_trim)
    assert len(engine.tokenizer.encode(" Paris")) == 1
    for phrase in ("Paris", "Par"):
        (output,) = run_rules(engine, f'phrase: "{phrase}"')
        assert (output.text, output.finish) == ("a Rome", "stop")
        assert set(list_event_kinds(output)) == {"phrase"}


def test_phrase_cannot_form_across_an_insertion(model_directory, run_rules):
    engine = ScriptedEngine(model_directory, build_choice_script("xy", "xz"))
    assert run_rules(engine, 'in x: text /x/\ninsert "*": x\nphrase: "*y"')[0].text == "x*z"


def test_completion_ends_when_all_tokens_are_masked(model_directory, run_rules):
    source = 'ban /^(?![*]$)/ "<|im_end|>" "<|im_start|>" "<|endoftext|>"\nphrase: "**"'
    pieces = []
    (output,) = run_rules(
        ScriptedEngine(model_directory, build_choice_script("***")), source, stream=pieces.append
    )
    assert (output.text, output.finish, "".join(pieces)) == ("", "hook", "")
    assert output.events[-1]["ended"]


def test_rewind_count_is_bounded(model_directory, run_rules):
    engine = ScriptedEngine(
        model_directory, lambda _, prefix: [b"!"] if prefix else [bytes([c]) for c in range(65, 91)]
    )
    phrases = " ".join(f'"{chr(letter)}!"' for letter in range(65, 91))
    assert run_rules(engine, f"phrase: {phrases}", max_tokens=2)[0].finish == "hook"
    assert run_rules(engine, f"phrase: {phrases}", max_tokens=4)[0].finish == "stop"


@pytest.mark.parametrize(
    ("looping_text", "expected_prefix"),
    [
        ("So: " + "we go round and round. " * 20, "So: we go round and round. "),
        ("".join(f"{n}. Trout\n" for n in range(1, 40)), "1. Trout\n2. "),
    ],
    ids=["sentence", "numbered list"],
)
def test_loopguard_rewinds_to_the_first_repeat(
    model_directory, run_rules, looping_text, expected_prefix
):
    (output,) = run_rules(
        ScriptedEngine(
            model_directory, build_choice_script(looping_text, expected_prefix + "Done.")
        ),
        "loopguard: 512",
    )
    assert (output.text, output.finish, list_event_kinds(output)) == (
        expected_prefix + "Done.",
        "stop",
        ["loopguard"],
    )


@pytest.mark.parametrize(
    "text",
    [
        ", ".join(map(str, range(60))),
        "\n".join(map(str, range(60))),
        "\nSing hey ho, hey!\n".join(
            [*tiny.TEXT.upper().split(".")[:2], "Quick foxes jump by", ""]
        ),
        "Say it twice, not more. " * 2,
    ],
    ids=["counting", "a number a line", "refrain", "twice"],
)
def test_loopguard_allows_legitimate_repeats(model_directory, run_rules, text):
    (output,) = run_rules(
        ScriptedEngine(model_directory, build_choice_script(text)), "loopguard: 512", max_tokens=400
    )
    assert (output.text, output.events) == (text, ())


def test_loopguard_limits_rewinds_for_a_persistent_loop(model_directory, run_rules):
    words, steps = tiny.TEXT.replace(",", "").replace(".", "").encode().split()[:16], []

    def prefer_loop(_, prefix):
        steps.append(prefix)
        loop_pieces = [b" capital", b" of", b" France"]
        return [loop_pieces[len(prefix.split()) % 3], *(b" " + word for word in words)]

    (output,) = run_rules(
        ScriptedEngine(model_directory, prefer_loop), "loopguard: 512", max_tokens=100
    )
    ngrams = [output.tokens[start : start + 8] for start in range(30, 93)]
    assert (output.finish, len(set(ngrams))) == ("length", len(ngrams))
    assert len(steps) < 200


def test_duplicate_list_item_is_masked_at_the_next_bullet():
    pieces = [b"*", b" sad", b" glum", b"\n"]
    finder, token_ids = LoopFinder(512, pieces.__getitem__), [0, 1, 3, 0, 2, 3, 0, 1, 3]
    assert finder.list_duplicate_item_tokens([*token_ids, 0]) == [1]
    assert (
        finder.list_duplicate_item_tokens(token_ids)
        == finder.list_duplicate_item_tokens([*token_ids, 0, 2])
        == []
    )


def test_loopguard_searches_only_its_window(model_directory, run_rules):
    engine = ScriptedEngine(
        model_directory, build_choice_script("ABCDEFGHIJKLMNOPQRSTUVWXYZ+-*/=" * 4)
    )
    assert not run_rules(engine, "loopguard: 64")[0].events
    assert run_rules(engine, "loopguard: 128")[0].events


def test_logits_are_bit_identical_where_no_rule_fires(model_directory, direction, tmp_path):
    class RecordingHook(RuleHook):
        def before(self, tokens, hidden, logits):
            super().before(tokens, hidden, logits)
            self.recorded_logits = [*getattr(self, "recorded_logits", []), logits.tobytes()]

    def record_logits(source):
        (tmp_path / "r").write_text('in never: after "no such text"\n' + source)
        program = compile_program(load_rules(tmp_path / "r"), engine.tokenizer, Settings().style)
        decode(engine, [[9, 8, 7]], 6, hooks=[hook := RecordingHook(program, 3, False, 9)])
        return hook.recorded_logits

    engine = load_engine(open_model(model_directory))
    with engine.open_batch(1, 9) as batch:
        original = batch.start(0, [9, 8, 7], {})[1].tobytes()
    baseline = record_logits('insert "x": always')
    inactive_rules = (
        'out a: 9*never\nban b: never\nadd d.npz 0: never\nphrase: "zzz"\nloopguard: 64'
    )
    assert baseline[0] == original
    assert record_logits(inactive_rules) == baseline != record_logits("add d.npz 0: 0.001")


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, seed=3)], ids=["greedy", "sampled"])
def test_completion_diverges_from_the_original_exactly_at_its_first_event(
    engine, run_rules, sampling
):
    originals = generate_with_engine(engine, to_prompts(PROMPTS), Settings(24, sampling)).outputs
    source = 'ban /[A-D]/\nphrase: "s"\nin e: text /e/\nout xyz: 9*e'
    steered = run_rules(engine, source, PROMPTS, 24, sampling=sampling)
    assert any(output.events for output in steered)
    for output, original in zip(steered, originals, strict=True):
        assert not set(output.text) & set("ABCDs")
        first = output.events[0]["position"] if output.events else 24
        assert output.tokens[:first] == original.tokens[:first]
        assert first == 24 or output.tokens[: first + 1] != original.tokens[: first + 1]


def test_next_input_matches_the_sampled_token(engine, run_rules):
    source = 'in letter: next /[a-z]/\ninsert "^": letter'
    for output in run_rules(engine, source, PROMPTS, 24, sampling=Sampling(2.0)):
        pieces = map(engine.tokenizer.get_token_bytes, output.tokens)
        expected = [n for n, piece in enumerate(pieces) if piece[:1].islower()]
        assert [event["position"] for event in output.events] == expected != []


def test_add_applies_the_scaled_direction_from_the_last_prompt_token(
    model_directory, direction, run_rules
):
    class AddDirectionHook(Hook):
        def __init__(self):
            self.taps = {1: lambda rows, _: np.vstack([rows[:-1], rows[-1] + 3 * direction[1]])}

    engine, prompts = load_engine(open_model(model_directory)), to_prompts(PROMPTS[:1])
    (expected,) = generate_with_engine(
        engine, prompts, Settings(12), hooks=[AddDirectionHook()]
    ).outputs
    (output,) = run_rules(engine, "add d.npz 1: 3", prompts, 12)
    assert (
        output.tokens
        == expected.tokens
        != run_rules(engine, "add d.npz 1: 0", prompts, 12)[0].tokens
    )
    assert output.events == ({"position": 0, "kind": "add", "line": 1},)


def test_untrimmable_cache_gives_the_same_completions(
    model_directory, direction, run_rules, monkeypatch
):
    engine = load_engine(open_model(model_directory))
    source = 'in a: text /[a-z]/\nin b: next /[a-z]/\nadd d.npz 0: a + b\nphrase: "e" "t" " "'
    trimmed = run_rules(engine, source, PROMPTS, 16, batch=2)
    monkeypatch.setattr(MlxBatch, "trim", lambda *_: False)
    assert run_rules(engine, source, PROMPTS, 16, batch=2) == trimmed
    assert {kind for output in trimmed for kind in list_event_kinds(output)} == {"add", "phrase"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ban /no such token/", "no token of original matches"),
        ("add wide.npz 0: 1", "hidden size 9"),
    ],
)
def test_rule_incompatible_with_the_model_is_rejected(model_directory, tmp_path, line, message):
    save_directions(tmp_path / "wide.npz", Directions("other", np.ones((2, 9))))
    (tmp_path / "r").write_text(f"\n{line}")
    with pytest.raises(FinecutError, match=f"Line 2 .*{message}"):
        generate_with_rules(model_directory, tmp_path / "r", ["x"])


@pytest.mark.peers
def test_add_is_rejected_for_gguf(gguf_file, direction, tmp_path):
    (tmp_path / "r").write_text("add d.npz 0: 1")
    with pytest.raises(FinecutError, match=r"Line 1 .*safetensors or MLX"):
        generate_with_rules(gguf_file, tmp_path / "r", ["x"])
