"""Selectors, on byte-level BPE and on SentencePiece."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.surgery.selection import utf8_coverage
from finecut.surgery.selection.selectors import Selectors, select
from tests.support import tiny


def can_encode(tokens, text):
    """Decide by brute force whether `text` occurs in some concatenation of `tokens`."""
    target = text.encode()
    if any(target in token for token in tokens):
        return True
    reachable_offsets = {
        offset
        for offset in range(1, len(target))
        if any(token.endswith(target[:offset]) for token in tokens)
    }
    for start in range(1, len(target)):
        if start in reachable_offsets:
            if any(token.startswith(target[start:]) for token in tokens):
                return True
            reachable_offsets |= {
                end for end in range(start + 1, len(target)) if target[start:end] in tokens
            }
    return False


def list_remaining_tokens(model, selection):
    banned_ids = set(selection.ids)
    return {
        token
        for token_id, token in enumerate(open_model(model, weights=False).vocabulary.tokens)
        if token_id not in banned_ids
    }


@pytest.fixture
def sentencepiece_directory(tmp_path):
    (tmp_path / "spm").mkdir()
    (tmp_path / "spm/tokenizer.model").write_bytes(tiny.train_sentencepiece(380))
    return tmp_path / "spm"


@pytest.fixture(params=["model_directory", "gguf_file", "sentencepiece_directory"])
def model(request):
    return request.getfixturevalue(request.param)


def test_word_selects_single_token_forms_and_reports_the_others(model, finecut):
    outcome = finecut("rows", "list", model, "--word", "paris")
    assert " Paris" in outcome.report["tokens"]
    assert {text.strip() for text in outcome.report["tokens"]} == {"Paris"}
    assert {"paris", " PARIS"} <= set(outcome.report["skipped_forms"])
    assert "spell a word out" in outcome.out


def test_han_selection_leaves_other_scripts_encodable(model):
    selection = select(model, Selectors(scripts=["Han"]))
    tokens = list_remaining_tokens(model, selection)
    assert not any(can_encode(tokens, chr(code_point)) for code_point in range(0x4E00, 0xA000, 97))
    assert all(can_encode(tokens, character) for character in "한뷁でゑヴ、。😀🦩é€")
    routes = selection.scripts.open_routes
    assert [route.first_byte for route in routes] == ["0xE2", "0xE3", "0xEF", "0xF0"]
    assert all(can_encode(tokens, route.example) for route in routes)
    assert selection.scripts.lost_characters == "".join(map(chr, range(0x4DC0, 0x4E00)))


def test_kept_charset_stays_encodable(model):
    selection = select(model, Selectors(scripts=["han"], keep_charsets=["Shift_JIS_2004"]))
    assert any("说" in text for text in selection.tokens)
    assert not any("的" in text for text in selection.tokens)
    assert all(
        can_encode(list_remaining_tokens(model, selection), character) for character in "日本語鬱𠮟"
    )


UTF8_FRAGMENTS = (
    st.text("aé中な한😀𠮟", min_size=1, max_size=3)
    .map(str.encode)
    .flatmap(lambda text: st.slices(len(text)).map(lambda part: text[part.start : part.stop]))
)


@given(st.sets(UTF8_FRAGMENTS, max_size=14))
def test_encodable_characters_match_brute_force(tokens):
    candidates = "aé中な한😀𠮟"
    encodable = utf8_coverage.find_encodable_characters(
        list(tokens), utf8_coverage.to_character_set(candidates)
    )
    assert set(utf8_coverage.format_character_set(encodable)) == {
        character for character in candidates if can_encode(tokens, character)
    }


@given(st.characters(min_codepoint=0x80, codec="utf-8"), st.integers(1, 3))
def test_code_point_range_is_exactly_the_characters_with_the_prefix(character, prefix_length):
    prefix = character.encode()[:-1][:prefix_length]
    span = utf8_coverage.get_code_point_range(utf8_coverage.get_incomplete_suffix(b"x" + prefix))
    for code_point in np.clip(
        [span.start - 1, span.start, ord(character), span.stop - 1, span.stop], 0, 0x10FFFF
    ):
        has_prefix = chr(code_point).encode(errors="surrogatepass").startswith(prefix)
        assert has_prefix == (span.start <= code_point < span.stop)


def test_text_selectors_exclude_eos_and_template_tokens(model_directory):
    tokenizer = json.loads((model_directory / "tokenizer.json").read_text())
    normal_token = tokenizer["added_tokens"][0] | {"special": False}
    tokenizer["added_tokens"] += [
        normal_token | {"id": 378, "content": "<think>"},
        normal_token | {"id": 379, "content": "<b>"},
    ]
    tiny.write_json(model_directory / "tokenizer.json", tokenizer)
    (model_directory / "chat_template.jinja").write_text("<think>")
    tiny.write_json(
        model_directory / "generation_config.json", {"eos_token_id": [2, tiny.get_token_id(">")]}
    )
    selection = select(model_directory, Selectors(regexes=[">"]))
    assert selection.tokens == ["<b>"]
    assert selection.protected == [*tiny.SPECIAL_TOKENS, ">", "<think>"]
    assert select(model_directory, Selectors(ids=[2])).ids == [2]


@pytest.mark.parametrize(
    "text", ["Paris\n的\nid:7\n", "\ufeffParis\r\n\r\n的 \r\n ID: 7", "\n\nid:007\rParis\t\r的\r\r"]
)
def test_list_file_ignores_bom_and_line_endings(model_directory, tmp_path, text):
    (tmp_path / "list.txt").write_bytes(text.encode())
    expected = select(model_directory, Selectors(contains=["Paris", "的"], ids=[7]))
    assert select(model_directory, Selectors(lists=[tmp_path / "list.txt"])) == expected


def test_long_substring_list_matches_regex_search(model_directory):
    filler = [f"zq{index:03}" for index in range(400)]
    assert (
        select(model_directory, Selectors(contains=["aris", *filler])).ids
        == select(model_directory, Selectors(regexes=["aris"])).ids
    )


@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        ({}, "Nothing is selected"),
        ({"words": ["Zanzibar"]}, "several tokens"),
        ({"contains": ["im_end"]}, "only by `ids`"),
        ({"contains": ["zzz"]}, "No token"),
        ({"contains": [""]}, "is empty"),
        ({"ids": [370]}, "from 0 to 369"),
        ({"ids": [-1]}, "from 0 to 369"),
        ({"regexes": ["("]}, "not valid"),
        ({"scripts": ["Chinese"]}, "not a Unicode script"),
        ({"scripts": ["Han"], "keep_charsets": ["hex"]}, "not a character set"),
        ({"keep_charsets": ["big5"], "ids": [1]}, "`scripts` too"),
    ],
)
def test_invalid_or_empty_selection_is_rejected(model_directory, selectors, message):
    with pytest.raises(FinecutError, match=message):
        select(model_directory, Selectors(**selectors))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nid:x", "line 2"),
        (b"id:999", "line 1"),
        (b"\n", "empty"),
        ("a".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_list_file_error_names_the_cause(model_directory, tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(FinecutError, match=message):
        select(model_directory, Selectors(lists=[tmp_path / "list.txt"]))
