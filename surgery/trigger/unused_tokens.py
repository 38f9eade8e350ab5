"""`rows spare`: list the unused tokens whose embedding rows a trigger can reuse."""

from dataclasses import dataclass

from finecut.formats.manifest.schema import read_manifest
from finecut.formats.opening import Source, open_model
from finecut.formats.patch.trigger_steps import TriggerStep
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.tokenizer.unused_tokens import UnusedToken, find_unused_tokens


@dataclass(frozen=True)
class UnusedTokensResult:
    model: str
    ids: list[int]
    """In the order in which `trigger train` allocates them."""
    rows: list[UnusedToken]

    __repr__ = format_result_repr


def list_unused_tokens(source: Source) -> UnusedTokensResult:
    """List padding rows, then reserved tokens that no template, EOS list or config value uses."""
    model = open_model(source, weights=False)
    manifest = read_manifest(model)
    # llama.cpp's converter marks a trigger of the form <|name|> as a control token.
    triggers = manifest.list_steps(TriggerStep) if manifest else []
    trigger_ids = {token_id for trigger in triggers for token_id in trigger.ids}
    rows = [row for row in find_unused_tokens(model) if row.id not in trigger_ids]
    return UnusedTokensResult(model.name, [row.id for row in rows], rows)
