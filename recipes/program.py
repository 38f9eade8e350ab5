"""Compile rules to the token ids and layers of one model, without loading its weights."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from finecut.formats.architectures import check_layer_index, get_layer_count
from finecut.formats.errors import FinecutError
from finecut.recipes.fitted import RuleNet
from finecut.recipes.loops import LoopFinder
from finecut.recipes.rules import (
    AddAction,
    BanAction,
    InsertAction,
    LoopGuard,
    OutAction,
    PhraseAction,
    PromptCondition,
)
from finecut.runtime.tokenization.tokenizer import Tokenizer

type TokenIdArray = NDArray[np.intp]


class Program:
    """Compiled rules, shared by all the completions of a run.

    Raises:
        FinecutError: If a rule is incompatible with the model.
    """

    def __init__(self, net: RuleNet, tokenizer: Tokenizer) -> None:
        self.rules = rules = net.rules
        self.linear_probes = net.linear_probes
        self.tokenizer = tokenizer
        self._check_dimensions(net)
        self.add_actions = [
            (action, net.directions[action.line].get_vector(action.layer))
            for action in rules.list_actions(AddAction)
        ]
        self.out_actions = [
            (action, self._encode_out_text(action)) for action in rules.list_actions(OutAction)
        ]
        self.insert_actions = rules.list_actions(InsertAction)
        self.loop_guards = [
            (guard, LoopFinder(guard.window, tokenizer.get_token_bytes))
            for guard in rules.list_actions(LoopGuard)
        ]
        self.ban_actions: list[tuple[BanAction, TokenIdArray]] = []
        phrases = rules.list_actions(PhraseAction)
        for ban in rules.list_actions(BanAction):
            if len(token_ids := self._select_banned_tokens(ban)):
                self.ban_actions.append((ban, token_ids))
            banned_pieces = map(tokenizer.get_token_bytes, token_ids)
            if ban.variants and ban.variants[0].encode() not in banned_pieces:
                # The text takes several tokens, so it must be banned as a phrase.
                phrases.append(PhraseAction(ban.line, ban.variants[0], ban.signal))
            elif ban.pattern and not len(token_ids):
                raise rules.build_error(
                    ban.line,
                    f"no token of {tokenizer.model.name} matches /{ban.pattern.compiled.pattern}/. "
                    "Change the pattern.",
                )
        self.phrase_actions = [(phrase, phrase.text.encode()) for phrase in phrases]
        self.can_rewind = bool(self.phrase_actions or self.loop_guards)
        self.needs_lookahead = bool(rules.probes) or any(
            exact_input.kind == "next" for exact_input in rules.exact_inputs.values()
        )
        self.find_tokens_containing = cache(self._find_tokens_containing)

    def get_piece(self, token_id: int) -> bytes | None:
        """Return the bytes that a token adds to the completion, or None for an EOS token."""
        if token_id in self.tokenizer.eos_token_ids:
            return None
        return self.tokenizer.get_token_bytes(token_id)

    def _find_tokens_containing(self, text: bytes) -> list[int]:
        eos_token_ids = self.tokenizer.eos_token_ids
        return [
            token_id
            for token_id, piece in self._iter_pieces()
            if text in piece and token_id not in eos_token_ids
        ]

    def _iter_pieces(self) -> Iterator[tuple[int, bytes]]:
        """Yield the id and bytes of each token that has a logit."""
        model = self.tokenizer.model
        return enumerate(model.vocabulary.tokens[: model.token_row_count])

    def _select_banned_tokens(self, ban: BanAction) -> TokenIdArray:
        vocabulary, pieces = self.tokenizer.model.vocabulary, self._iter_pieces()
        if ban.pattern is None:
            variants = {text.encode() for text in ban.variants}
            token_ids = [token_id for token_id, piece in pieces if piece in variants]
        else:  # Exclude structural tokens, so that a broad pattern cannot ban EOS.
            texts = ((token_id, piece.decode(errors="ignore")) for token_id, piece in pieces)
            token_ids = sorted(ban.pattern.select(texts) - vocabulary.structural_ids)
        return np.array(token_ids, np.intp)

    def _encode_out_text(self, action: OutAction) -> tuple[int, ...]:
        """Return tokens that decode to exactly the text of `action`."""
        # SentencePiece prepends a space at the start of its input, but not after a newline.
        for prefix in ("", "\n"):
            token_ids = self.tokenizer.encode(prefix + action.text)
            for start in range(len(token_ids)):
                if self.tokenizer.decode(token_ids[start:]) == action.text:
                    return tuple(token_ids[start:])
        raise self.rules.build_error(
            action.line,
            f"the tokenizer of {self.tokenizer.model.name} cannot encode this text exactly. "
            "Use an insert rule.",
        )

    def _check_dimensions(self, net: RuleNet) -> None:
        """Check the linear probes, directions and layer indices against the model."""
        model = self.tokenizer.model
        layer_count, hidden_size = get_layer_count(model), model.tensors[model.head].shape[-1]
        for name, probe in net.linear_probes.items():
            if len(probe.weights) != hidden_size:
                raise FinecutError(
                    f"The linear probe '{name}' in {net.rules.path} has size {len(probe.weights)}, "
                    f"but the hidden size of {model.name} is {hidden_size}. Fit the rules again."
                )
        layer_rules: list[PromptCondition | AddAction] = [
            *net.rules.conditions.values(),
            *net.rules.list_actions(AddAction),
        ]
        for rule in layer_rules:
            try:
                if model.format == "gguf":
                    raise FinecutError(
                        "this rule needs a forward hook on a layer, which llama.cpp does not "
                        f"provide for {model.name}. Use the safetensors or MLX model."
                    )
                if isinstance(rule, AddAction):
                    net.directions[rule.line].check_shape(model.name, layer_count, hidden_size)
                check_layer_index(model, rule.layer)
            except FinecutError as error:
                raise net.rules.build_error(rule.line, error) from None
