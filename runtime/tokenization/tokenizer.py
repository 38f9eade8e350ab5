"""Encode prompts to the same token ids as the model's own engine, and decode them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

lazy import tokenizers
lazy from transformers import AutoTokenizer

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.tokenizer.loading import translate_tokenizer_errors
from finecut.runtime.prompts.prompt import Prompt
from finecut.runtime.prompts.records import MAX_LENGTH
from finecut.runtime.tokenization.chat_template import DEFAULT_STYLE, ChatStyle, render_chat
from finecut.runtime.validation import check_context_length

_CHUNK_LENGTH, _OVERLAP_LENGTH = 2**15, 64
_WORD_BOUNDARY = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)")
_SPECIAL_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "pad_token")
_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")


@dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer and chat template, on either backend."""

    model: Checkpoint
    tokenize: Callable[[str, bool], list[int]]
    """The backend: takes a text, and whether to add special tokens such as BOS."""
    eos_token_ids: frozenset[int]
    template: str
    """The default chat template; empty where there is none."""
    special_tokens: Mapping[str, str]
    """The text of each special token that is a chat template variable, such as `bos_token`."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Return the token ids of `text`, optionally with special tokens such as BOS added."""
        if len(text) > MAX_LENGTH:
            raise FinecutError(
                f"The text that begins {text[:40]!r} has over {MAX_LENGTH:,} characters "
                "in one chunk. Shorten it, or break it into lines."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise FinecutError(f"{text[:40]!r} is not UTF-8 text. Type it as UTF-8.") from None
        tokens = self.tokenize(text, add_special_tokens)
        if tokens and 0 < self.model.token_row_count <= max(tokens):
            raise FinecutError(
                f"The tokenizer of {self.model.name} produces token id {max(tokens)}, but the "
                f"embedding matrix has {self.model.token_row_count:,} rows. Use the tokenizer "
                "files that belong to these weights."
            )
        return tokens

    def encode_long(self, text: str) -> Iterator[int]:
        """Encode `text` in chunks. A single call takes over 100 times the text's size in memory."""
        start = 0
        while start < len(text):
            matches = _WORD_BOUNDARY.finditer(text, start + _CHUNK_LENGTH)
            offsets = (match.start() for match in matches)
            stop = next((i for i in offsets if self._is_token_boundary(text, i)), len(text))
            # The overlap with the previous chunk keeps the backend from adding a prefix space.
            overlap = text[max(0, start - _OVERLAP_LENGTH) : start]
            yield from self.encode(overlap + text[start:stop])[len(self.encode(overlap)) :]
            start = stop

    def encode_windows(self, text: str, window_size: int) -> Iterator[list[int]]:
        """Yield consecutive windows, each with any BOS token. The last one may be shorter."""
        prefix_tokens, tokens = self.encode("", add_special_tokens=True), self.encode_long(text)
        while window := list(islice(tokens, max(window_size - len(prefix_tokens), 0))):
            yield prefix_tokens + window

    def _is_token_boundary(self, text: str, offset: int) -> bool:
        start, stop = offset - _OVERLAP_LENGTH, offset + _OVERLAP_LENGTH
        leading_tokens = self.encode(text[start:offset])
        return self.encode(text[start:stop])[: len(leading_tokens)] == leading_tokens

    def get_token_bytes(self, token: int) -> bytes:
        """Return the token's bytes, which are empty for a padding row of the embedding matrix."""
        tokens = self.model.vocabulary.tokens
        return tokens[token] if token < len(tokens) else b""

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.get_token_bytes, tokens)).decode(errors="replace")

    def is_chat(self, style: ChatStyle = DEFAULT_STYLE) -> bool:
        return bool(self.template) and not style.raw

    def render(self, prompt: Prompt, style: ChatStyle = DEFAULT_STYLE) -> str:
        """Return the model's input text for `prompt`, with the chat template applied."""
        if self.is_chat(style):
            try:
                return render_chat(
                    self.template, prompt.messages, style.thinking, self.special_tokens
                )
            except FinecutError as error:
                raise FinecutError(
                    f"{prompt.location} fails in the chat template of {self.model.name}: {error}. "
                    "Change its messages, or set `raw`."
                ) from None
        if len(prompt.messages) > 1:
            raise FinecutError(
                f"{prompt.location} has several messages, but {self.model.name} is being run with "
                'no chat template. Give the whole text as "prompt".'
            )
        return prompt.text

    def encode_prompt(
        self, prompt: Prompt, style: ChatStyle = DEFAULT_STYLE, new_token_count: int = 0
    ) -> list[int]:
        """Return the prompt's token ids, and check that the tokens to generate fit after them."""
        tokens = self.encode(self.render(prompt, style), add_special_tokens=not self.is_chat(style))
        if not (prompt.text and tokens):
            raise FinecutError(f"{prompt.location} is empty. Give it some text.")
        check_context_length(self.model, prompt.location, len(tokens), new_token_count)
        return tokens

    def encode_completion(
        self, prompt: Prompt, text: str, style: ChatStyle = DEFAULT_STYLE
    ) -> list[int]:
        """Return the token ids of `text` as a completion of `prompt`, without an EOS token."""
        prompt_tokens = self.encode_prompt(prompt, style)
        # Encoded alone, the text could gain a prefix space. Joined, it could merge with the prompt.
        joined = self.encode(
            self.render(prompt, style) + text, add_special_tokens=not self.is_chat(style)
        )
        offset = len(prompt_tokens)
        tokens = joined[offset:] if joined[:offset] == prompt_tokens else self.encode(text)
        subject = f"{prompt.location}, with its completion,"
        check_context_length(self.model, subject, offset + len(tokens))
        return tokens


@lru_cache(maxsize=1)
def load_directory_tokenizer(model: Checkpoint) -> Tokenizer:
    """Load the tokenizer of a safetensors model.

    Importing transformers takes seconds, so it is used only where tokenizer.json is missing.
    """
    try:
        special_tokens_map = model.read_json("special_tokens_map.json")
        config = special_tokens_map | model.read_json("tokenizer_config.json")
        if file := model.files.get("tokenizer.json"):
            backend = tokenizers.Tokenizer.from_buffer(file.tobytes())
        elif model.files.keys() & {"tokenizer.model", "vocab.json"}:
            loaded = AutoTokenizer.from_pretrained(model.path, trust_remote_code=False)
            backend = loaded.backend_tokenizer
        else:
            raise FileNotFoundError("it has no tokenizer.json")
        added_tokens = config.get("added_tokens_decoder", {})
        for token in (added_tokens[key] for key in sorted(added_tokens, key=int)):
            if backend.token_to_id(token["content"]) is None:
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise FinecutError(
            f"The tokenizer of {model.name} cannot be loaded: {error}. "
            "Copy the original's tokenizer files into the directory."
        ) from None
    backend.no_truncation()
    backend.no_padding()
    with translate_tokenizer_errors(model.path):
        template = _read_default_template(model, config)
        special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name in _SPECIAL_TOKEN_KEYS
            if (value := config.get(name))
        }
    return Tokenizer(
        model,
        lambda text, add_special: backend.encode(text, add_special_tokens=add_special).ids,
        model.vocabulary.eos_token_ids,
        template,
        special_tokens,
    )


def _read_default_template(model: Checkpoint, config: dict[str, Any]) -> str:
    for name in ("additional_chat_templates/default.jinja", "chat_template.jinja"):
        if template_file := model.files.get(name):
            return template_file.tobytes().decode()
    templates = (model.read_json("chat_template.json") | config).get("chat_template") or ""
    if isinstance(templates, str):
        return templates
    return str(
        next((entry["template"] for entry in templates if entry.get("name") == "default"), "")
    )
