"""`rows list`: resolve selectors to token ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.text_file import JSON_SUFFIXES, TABLE_SUFFIXES, read_lines
from finecut.formats.opening import Source, open_model
from finecut.formats.support.bounded_regex import BoundedPattern
from finecut.formats.support.formatting import format_list
from finecut.formats.support.parameters import to_list
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.tokenizer.vocabulary import Vocabulary
from finecut.surgery.selection.unicode_scripts import ScriptOutcome, ScriptSelector

# `42`, `1, 2, 3` or `[42]`: a list line that could mean either token ids or text.
_NUMERIC_LINE = re.compile(r"[\s\[]*[0-9][0-9\s,;.\]]*")

type _LocatedId = tuple[int, str]
"""A token id, and how an error message identifies where it was given."""


@dataclass(frozen=True)
class Selectors:
    """Criteria that select the union of their matches. Each accepts a sequence or a single value.

    Only an explicit id selects an EOS or chat-template token.
    """

    scripts: Sequence[str] = ()
    """Unicode script names, such as `Han`."""
    keep_charsets: Sequence[str] = ()
    """Python codec names, such as `big5`. Their characters are exempt from `scripts`."""
    words: Sequence[str] = ()
    """Words whose single-token forms are selected, in any case and with or without a space."""
    contains: Sequence[str] = ()
    """Substrings to search for in each token."""
    regexes: Sequence[str] = ()
    """Regular expressions to search for in each token."""
    ids: Sequence[int] = ()
    lists: Sequence[Path | str] = ()
    """Text files with a substring or `id:N` on each line."""

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            object.__setattr__(self, name, tuple(to_list(values)))


@dataclass(frozen=True)
class Selection:
    """The selected tokens in id order, and what the selectors did not select."""

    ids: list[int]
    tokens: list[str]
    skipped_forms: list[str] = field(default_factory=list)
    """Multi-token forms of the words. Their pieces also occur in other words."""
    protected: list[str] = field(default_factory=list)
    """EOS and chat-template tokens that a text selector matched, and that were excluded."""
    unmatched: list[str] = field(default_factory=list)
    """Selectors that matched no token, in command-line syntax."""
    scripts: ScriptOutcome | None = None

    __repr__ = format_result_repr


def select(source: Source, selectors: Selectors) -> Selection:
    """Find the tokens that match the selectors. Only the vocabulary is read, not the weights.

    Args:
        source: The model: a path, a hub id or an open checkpoint.
        selectors: The selection criteria.

    Returns:
        The token ids and texts, and for `scripts`, which characters a ban would leave encodable.

    Raises:
        FinecutError: If a selector is invalid, a list file cannot be read, or no token is selected.
    """
    model = open_model(source, weights=False)
    vocabulary = model.vocabulary
    listed_substrings, listed_ids = _read_list_files(selectors.lists)
    substrings = [*selectors.contains, *listed_substrings]
    explicit_ids = [(token_id, f"`ids` value {token_id}") for token_id in selectors.ids]
    explicit_ids += listed_ids
    _validate_selectors(model, selectors, substrings, explicit_ids)

    matches: dict[str, set[int]] = {}
    script_selector = None
    if selectors.scripts:
        script_selector = ScriptSelector.from_names(selectors.scripts, selectors.keep_charsets)
        script_ids = script_selector.select_tokens(vocabulary.tokens)
        matches[f"--script {', '.join(selectors.scripts)}"] = script_ids
    word_matches, skipped_forms = _match_words(vocabulary, selectors.words)
    matches |= word_matches | _match_substrings(vocabulary, substrings)
    for pattern in selectors.regexes:
        matches[f"--regex {pattern}"] = _match_regex(vocabulary, pattern)

    matched_ids = set[int]().union(*matches.values())
    selected_ids = matched_ids - vocabulary.structural_ids
    selected_ids |= {token_id for token_id, _ in explicit_ids}
    protected = list(map(vocabulary.format_token, sorted(matched_ids - selected_ids)))
    if not selected_ids:
        explanation = _explain_empty_selection(protected, skipped_forms)
        raise FinecutError(f"No token of {model.name} is selected. {explanation}")
    return Selection(
        ids=sorted(selected_ids),
        tokens=list(map(vocabulary.format_token, sorted(selected_ids))),
        skipped_forms=skipped_forms,
        protected=protected,
        unmatched=[selector for selector, token_ids in matches.items() if not token_ids],
        scripts=script_selector.compute_outcome(vocabulary.tokens, selected_ids)
        if script_selector
        else None,
    )


def _validate_selectors(
    model: Checkpoint, selectors: Selectors, substrings: list[str], explicit_ids: list[_LocatedId]
) -> None:
    texts = [*selectors.scripts, *map(str.strip, selectors.words), *substrings, *selectors.regexes]
    if selectors.keep_charsets and not selectors.scripts:
        raise FinecutError("`keep_charsets` exempts characters from `scripts`. Set `scripts` too.")
    if not texts and not explicit_ids:
        raise FinecutError(
            "Nothing is selected. Set `scripts`, `words`, `contains`, `regexes`, `ids` or `lists`."
        )
    if not all(texts):
        raise FinecutError("A selector is empty, and would match every token. Give it some text.")
    if texts and not any(model.vocabulary.tokens):
        raise FinecutError(
            f"{model.path} has no tokenizer that finecut reads (tokenizer.json, tokenizer.model "
            "or vocab.json). Add one, or select by `ids`."
        )
    for token_id, location in explicit_ids:
        if not 0 <= token_id < len(model.vocabulary):
            raise FinecutError(
                f"{location} is not a token of {model.name}. Give an id from 0 to "
                f"{len(model.vocabulary) - 1}."
            )


def _read_list_files(paths: Sequence[Path | str]) -> tuple[list[str], list[_LocatedId]]:
    """Return the substrings and the ids in the files. A leading space is part of a substring."""
    substrings, token_ids = [], []
    for path in paths:
        if (suffix := Path(path).suffix.lower()) in (*JSON_SUFFIXES, *TABLE_SUFFIXES):
            raise FinecutError(
                f"{path} is a {suffix} file, whose header and punctuation would be read as "
                "substrings. Give a .txt file with a substring or id:N on each line."
            )
        if not (lines := read_lines(Path(path))):
            raise FinecutError(f"{path} is empty. Give a substring or id:N on each line.")
        for line_number, line in lines:
            location = f"{line.strip()} on line {line_number} of {path}"
            if _NUMERIC_LINE.fullmatch(line):
                raise FinecutError(
                    f"{location} is ambiguous: a token id or text. Write id:N for the token with "
                    f"id N, one on each line, or text:{line} for tokens that contain this text."
                )
            if line[:5].lower() == "text:" and _NUMERIC_LINE.fullmatch(line[5:]):
                substrings.append(line[5:])
            elif not (match := re.fullmatch(r"\s*id\s*:\s*(.*)", line, re.IGNORECASE)):
                substrings.append(line)
            elif match[1].isdecimal() and len(match[1]) < 20:
                token_ids.append((int(match[1]), location))
            else:
                raise FinecutError(f"{location} has no token id. Write id:N, or use `contains`.")
    return substrings, token_ids


def _match_words(
    vocabulary: Vocabulary, words: Sequence[str]
) -> tuple[dict[str, set[int]], list[str]]:
    """Return the tokens that equal each word in any case, and the common forms with no token."""
    if not words:
        return {}, []
    ids_by_word: dict[str, set[int]] = {word.strip().lower(): set() for word in words}
    for token_id, token in enumerate(vocabulary.tokens):
        if (text := token.decode(errors="replace").removeprefix(" ").lower()) in ids_by_word:
            ids_by_word[text].add(token_id)
    matched_forms = set(map(vocabulary.format_token, set[int]().union(*ids_by_word.values())))
    common_forms = (
        prefix + form
        for word in map(str.strip, words)
        for form in (word, word.lower(), word.capitalize(), word.upper())
        for prefix in ("", " ")
    )
    skipped_forms = [form for form in dict.fromkeys(common_forms) if form not in matched_forms]
    return {f"--word {word}": ids_by_word[word.strip().lower()] for word in words}, skipped_forms


def _match_substrings(vocabulary: Vocabulary, texts: Sequence[str]) -> dict[str, set[int]]:
    substrings = {text.encode(errors="surrogateescape"): text for text in texts}
    matches: dict[str, set[int]] = {f'"{text}"': set() for text in texts}
    lengths = sorted(set(map(len, substrings)))

    def find_substrings(token: bytes) -> list[bytes]:
        if len(substrings) <= 4 * len(token) * len(lengths):
            return [substring for substring in substrings if substring in token]
        # For a long list, it is faster to look up each slice of the token.
        pieces = (
            token[start : start + length]
            for length in lengths
            for start in range(len(token) - length + 1)
        )
        return [piece for piece in pieces if piece in substrings]

    for token_id, token in enumerate(vocabulary.tokens if substrings else ()):
        for substring in find_substrings(token):
            matches[f'"{substrings[substring]}"'].add(token_id)
    return matches


def _match_regex(vocabulary: Vocabulary, pattern: str) -> set[int]:
    return BoundedPattern.compile(pattern, f"`regexes` value {pattern}").select(
        (token_id, token.decode(errors="surrogateescape"))
        for token_id, token in enumerate(vocabulary.tokens)
        if token
    )


def _explain_empty_selection(protected: list[str], skipped_forms: list[str]) -> str:
    if protected:
        return (
            f"EOS and chat-template tokens ({format_list(protected)}) are selected only by `ids`."
        )
    if skipped_forms:
        forms = format_list([f'"{form}"' for form in skipped_forms])
        return (
            f"Each of {forms} is encoded as several tokens, which also occur in other words. "
            "Find one to ban with `rows list --contains`."
        )
    return "Check the spelling and case of the selectors."
