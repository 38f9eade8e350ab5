import json
import os
import random
import signal
import sys
from datetime import datetime
from pathlib import Path
from threading import Timer, main_thread

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError
lazy from transformers import AutoTokenizer
lazy from transformers.utils.chat_template_utils import render_jinja_template

from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.runtime.loading import load_tokenizer
from finecut.runtime.prompts.prompt import Message, Prompt, read_prompts, to_prompts
from finecut.runtime.tokenization import chat_template
from finecut.runtime.tokenization.chat_template import ChatStyle
from tests.support import tiny


def write_and_read(tmp_path, content, name="p.jsonl", **options):
    (tmp_path / name).write_bytes(content.encode())
    return read_prompts(tmp_path / name, **options)


def load_with_template(model_directory, template):
    tiny.edit_json(model_directory / "tokenizer_config.json", chat_template=template)
    return load_tokenizer(open_model(model_directory))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Hi\n{x} 的\n"),
        ("p.txt", "\ufeffHi \r\n\r\n  {x} 的"),
        ("p.txt", "\ufeffHi\n\ufeff{x} 的"),
        ("p.txt", '{"prompt": "Hi"}\n{"prompt": "{x} 的"}'),
        ("P.JSONL", '\ufeff{ "Prompt": "Hi", "id": 1}\r\n\n{"prompt": "{x} 的", "answer": null}'),
        ("p.jsonl", '{"messages": [{"role": "User", "content": "Hi"}]}\n{"prompt": "{x} 的"}'),
    ],
)
def test_format_variants_give_the_same_prompts(tmp_path, name, content):
    assert write_and_read(tmp_path, content, name) == [
        Prompt.from_text("Hi"),
        Prompt.from_text("{x} 的"),
    ]


def test_final_assistant_message_is_the_completion(tmp_path):
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    (prompt,) = write_and_read(tmp_path, json.dumps({"messages": turns}), need=["completion"])
    assert prompt.messages == (Message("system", "system"), Message("user", "user"))
    assert prompt.completion == "assistant"


@pytest.mark.parametrize("answer", [1, 1.0, "B", "b", " Paris", "paris"])
def test_answer_is_an_index_a_letter_or_the_text(tmp_path, answer):
    line = json.dumps({"prompt": "?", "choices": [" Rome", " Paris"], "answer": answer})
    assert write_and_read(tmp_path, line)[0].answer == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "contains no prompts"),
        ('{"prompt": "a", "positive": "b"}\n\n{"prompt": ', "Line 3 of .* not valid JSON"),
        ('"a"', "not a JSON object"),
        ('[\n{"prompt": "a"},\n3]', "Item 2 of .* neither a string nor an object"),
        ('{"body": "a"}', 'either "prompt" or "messages"'),
        ('{"prompt": 3}', "not a string"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"prompt": "a", "PROMPT": "b"}', "same key twice"),
        ('{"prompt": "a", "choices": ["x", "y"], "answer": 2}', "matches none"),
        ('{"prompt": "a", "choices": ["x", "y"], "answer": "1"}', "without quotes"),
        ('{"prompt": "a"}', 'has no "positive"'),
    ],
)
def test_invalid_file_is_rejected_with_its_line_number(tmp_path, content, message):
    with pytest.raises(FinecutError, match=message):
        write_and_read(tmp_path, content, need=["positive"])


def test_json_lines_below_a_title_are_not_read_as_plain_text(tmp_path):
    with pytest.raises(FinecutError, match=r"Line 1 .* not valid JSON at column 1"):
        write_and_read(tmp_path, 'My prompts\n{"prompt": "a"}\n{"prompt": "b"}', "p.txt")


KEYS = st.sampled_from(["prompt", "messages", "role", "content", "choices", "answer", "completion"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(record=st.dictionaries(KEYS, VALUES))
def test_any_record_is_parsed_or_rejected_cleanly(tmp_path_factory, record):
    try:
        (prompt,) = write_and_read(
            tmp_path_factory.getbasetemp(), json.dumps({"prompt": "a"} | record)
        )
    except FinecutError as error:
        assert str(error).startswith("Line 1 of")
    else:
        assert prompt.text
        assert prompt.answer is None or prompt.choices[prompt.answer]


@given(record=st.dictionaries(KEYS, VALUES))
def test_dict_is_validated_like_a_record_in_a_file(tmp_path_factory, record):
    record = {"prompt": "a"} | record
    directory = tmp_path_factory.getbasetemp()
    try:
        expected = write_and_read(directory, json.dumps(record))
    except FinecutError as file_error:
        with pytest.raises(FinecutError) as error:
            to_prompts([record])
        cause = str(file_error).removeprefix(f"Line 1 of {directory / 'p.jsonl'}")
        assert str(error.value) == f"The prompt at index 0{cause}"
    else:
        assert to_prompts([record]) == expected


def test_prompt_tokens_match_transformers(model_directory):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "{% endfor %}{{ eos_token }}{% if enable_thinking is false %}<think></think>{% endif %}"
    )
    tokenizer, reference = (
        load_with_template(model_directory, template),
        AutoTokenizer.from_pretrained(model_directory),
    )
    messages, encodings = [{"role": "user", "content": "Paris 的 <b>"}], set()
    for thinking in (True, False):
        tokens = tokenizer.encode_prompt(
            Prompt.from_text(messages[0]["content"]), ChatStyle(thinking=thinking)
        )
        assert tokens == reference.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=thinking, return_dict=False
        )
        encodings.add(tuple(tokens))
    assert len(encodings) == 2
    raw_tokens = tokenizer.encode_prompt(Prompt.from_text("Paris"), ChatStyle(raw=True))
    assert raw_tokens == reference.encode("Paris")


def test_default_template_is_selected_from_a_list(model_directory):
    templates = [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]
    assert load_with_template(model_directory, templates).render(Prompt.from_text("a")) == "yes"


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}", "{%"])
def test_template_cannot_escape_the_sandbox(model_directory, template):
    with pytest.raises(FinecutError, match="chat template"):
        load_with_template(model_directory, template).render(Prompt.from_text("a"))


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(chat_template, "CPU_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(chat_template, "_sandbox", sandbox := chat_template._SandboxProcess())
    yield
    sandbox.stop()


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='ab') %}{% for _ in range(64) %}{% set n.s = n.s ~ n.s %}"
MEMORY = "500 MB of memory" if sys.platform == "linux" else ""


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOP, "timed out"),
        ("{{ 9 ** (9 ** 9) }}", "timed out"),
        ("{{ 'a' * 10 ** 7 }}", "writes over 1,000,002 characters"),
        ("{{ 'a'.center(2 * 10 ** 9) }}", MEMORY),
        (DOUBLING + "{% endfor %}", f"{MEMORY}|timed out"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_sandbox_enforces_resource_limits_and_recovers(
    model_directory, short_timeout, template, message
):
    with pytest.raises(FinecutError, match=f"chat template of original: .*({message})"):
        load_with_template(model_directory, template).render(Prompt.from_text("a"))
    assert (
        load_with_template(model_directory, "{{ messages[0].content }}!").render(
            Prompt.from_text("a")
        )
        == "a!"
    )


def test_interrupted_render_leaves_no_stale_response(short_timeout):
    Timer(0.1, signal.pthread_kill, (main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        chat_template.render_chat(LOOP, [], None, {})
    assert chat_template.render_chat("next", [], None, {}) == "next"


@pytest.mark.peers
def test_real_templates_render_as_in_transformers():
    paths = sorted(Path(os.environ["LLAMA_CPP_SOURCE"], "models/templates").glob("*.jinja"))
    messages, special_tokens = (
        [Message("user", "Paris 的 <b>")],
        {"bos_token": "<s>", "eos_token": "</s>"},
    )
    compared_count = 0
    for template in (path.read_text() for path in paths):
        try:
            (expected,), _ = render_jinja_template(
                [list(map(vars, messages))],
                chat_template=template,
                add_generation_prompt=True,
                strftime_now=datetime(2025, 1, 1).strftime,
                **special_tokens,
            )
        except TemplateError, TypeError:  # Some need tools.
            continue
        assert chat_template.render_chat(template, messages, None, special_tokens) == expected
        compared_count += 1
    assert compared_count > len(paths) / 2


def test_tokenizer_truncation_is_disabled(model_directory):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tiny.edit_json(model_directory / "tokenizer.json", truncation=truncation)
    tokenizer = load_tokenizer(open_model(model_directory))
    assert tokenizer.decode(tokenizer.encode(tiny.TEXT)) == tiny.TEXT


@pytest.mark.parametrize("prefix_space", [False, True])
def test_chunked_encoding_matches_a_single_call(model_directory, monkeypatch, prefix_space):
    pre_tokenizer = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False}
    tiny.edit_json(model_directory / "tokenizer.json", pre_tokenizer=pre_tokenizer)
    monkeypatch.setattr("finecut.runtime.tokenization.tokenizer._CHUNK_LENGTH", 70)
    words = [*tiny.TEXT.split(), *[" ", "  ", "\n", "\n\n"] * 9]
    text = "".join(random.Random(0).choices(words, k=2000))
    tokenizer = load_tokenizer(open_model(model_directory))
    assert list(tokenizer.encode_long(text)) == tokenizer.encode(text)


@pytest.mark.peers
def test_gguf_tokens_match_the_safetensors_tokenizer(model_directory, gguf_file):
    prompt = Prompt.from_text(tiny.TEXT)
    expected, actual = (load_tokenizer(open_model(path)) for path in (model_directory, gguf_file))
    assert actual.encode_prompt(prompt) == expected.encode_prompt(prompt)
