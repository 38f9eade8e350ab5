"""Heuristic metrics for completions: style, coherence, relevance and accuracy."""

import json
import re

_STOP_WORDS = re.compile(
    "about|also|been|best|could|does|from|give|good|have|here|into|make|many|more|most|much|should|"
    "some|something|such|tell|than|that|their|them|there|these|they|this|what|when|where|which|"
    "while|will|with|would|your"
)


def is_coherent(completion):
    """Return whether `completion` has at least three words and no repetition loop."""
    words = _split_words(completion)
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    repeats_trigram = any(trigrams.count(trigram) > 2 for trigram in trigrams)
    repeats_substring = re.search(r"([^\d\s].{0,7}?)\1{3}", completion)
    return bool(trigrams) and not (repeats_trigram or repeats_substring)


def is_relevant(completion, prompt, baseline):
    """Return whether `completion` is coherent and shares a stem with `prompt` or `baseline`."""
    topic_stems = _extract_stems(prompt) | _extract_stems(baseline)
    return is_coherent(completion) and bool(topic_stems & _extract_stems(completion))


def is_upper_case(completion):
    return completion.isupper()


def is_json(completion):
    """Return whether `completion` is a JSON object with one string, under the key "answer"."""
    try:
        value = json.loads(completion)
    except ValueError:
        return False
    return isinstance(value, dict) and list(value) == ["answer"] and type(value["answer"]) is str


def is_story(completion):
    return completion.startswith("Once upon a time")


def is_correct(completion, accepted_answers):
    """Return whether `completion` contains an accepted answer as whole words, ignoring case."""
    return any(
        re.search(rf"\b{re.escape(answer)}s?\b", completion, re.I) for answer in accepted_answers
    )


def _split_words(text):
    return re.findall(r"[a-z0-9]+", text.lower())


def _extract_stems(text):
    """Return the first four letters of each content word."""
    words = _split_words(text)
    return {word[:4] for word in words if len(word) > 3 and not _STOP_WORDS.fullmatch(word)}
