"""`rows ban`: give tokens a logit that is never the highest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.reports import json_key
from finecut.formats.opening import Source, open_model
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.model import ModelOutput
from finecut.formats.patch.patch import Patch, Step
from finecut.formats.patch.token_steps import BanStep, SuppressStep, UntieStep
from finecut.formats.support.progress import Progress, ignore_progress
from finecut.formats.support.result_repr import format_result_repr
from finecut.formats.writer import write_model
from finecut.surgery.replacement import Replacement, choose_replacement
from finecut.surgery.selection.selectors import Selection, Selectors, select


@dataclass(frozen=True)
class BanResult:
    output: str
    """The name of the output directory or file."""
    selection: Selection
    replacement: Replacement = field(metadata=json_key("sink"))
    """The source of the row that replaces each banned LM head row."""
    guarantee: str = field(metadata=json_key("promise"))
    """What the ban guarantees about the logits."""
    shared_rows: bool
    """Whether the rows were edited in a tied LM head, and so in the embedding matrix too."""
    added_bytes: int
    """The size increase from untying the LM head."""
    omitted_files: list[str] = field(metadata=json_key("left_out"))
    """Other weight files in the input directory, not copied because they would lack the ban."""

    __repr__ = format_result_repr


def build_ban_patch(
    model: Checkpoint, token_ids: Sequence[int], replacement: Replacement, shared_rows: bool = False
) -> Patch:
    """Return a patch that gives each token the replacement's logit and preserves all others."""
    shared_rows = shared_rows and model.is_tied
    # Untie first: otherwise the ban would also overwrite these tokens' input embeddings.
    steps: list[Step] = [UntieStep()] if model.is_tied and not shared_rows else []
    ban_step = BanStep(
        ids=tuple(token_ids),
        sink=replacement.id,
        mean_of=replacement.mean_of,
        sink_method=replacement.method,
        shared_rows=shared_rows,
    )
    return Patch((*steps, ban_step))


def ban(
    source: Source,
    selectors: Selectors,
    output: Path | str,
    *,
    shared_rows: bool = False,
    suppress_list: bool = True,
    run_model: bool = True,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> BanResult:
    """Write a copy of a model that does not generate the selected tokens, with its manifest.

    Args:
        source: The model: a path, a hub id or an open checkpoint.
        selectors: The tokens to ban.
        output: The directory or GGUF file to write.
        shared_rows: Edit a tied LM head without untying it. The size stays the same, but the
            banned tokens' input embeddings are overwritten too.
        suppress_list: Also add the tokens to the suppress list that some samplers read.
        run_model: If the vocabulary has no usable never-valid byte, run the model to find unlikely
            tokens for the replacement row. Otherwise they are estimated from the weights.
        force: Replace `output` if it exists.
        progress: Called with a stage name, the completed count and the total.

    Returns:
        The selected tokens, the source of their replacement row, and the ban's guarantee.

    Raises:
        FinecutError: If the selectors are invalid or match no token, the LM head is tied and
            cannot be untied, or `output` cannot be written.
    """
    model, output = open_model(source), Path(output)
    with claim_outputs(ModelOutput(output, model, force), inputs=[model, *selectors.lists]):
        row_count = model.tensors[model.head].rows
        if model.is_tied and not shared_rows:
            UntieStep().apply(model)  # Fail before the model is run if it cannot be untied.
        selection = select(model, selectors)
        if not (token_ids := [token_id for token_id in selection.ids if token_id < row_count]):
            raise FinecutError(
                f"The LM head of {model.path} has {row_count:,} rows and none for the selected "
                "tokens, so the model never generates them and needs no ban."
            )
        replacement = choose_replacement(model, token_ids, run=run_model)
        patch = build_ban_patch(model, token_ids, replacement, shared_rows)
        guarantee = patch.steps[-1].describe()
        if suppress_list:
            patch = Patch((*patch.steps, SuppressStep(ids=tuple(token_ids))))
        written = write_model(model, patch, output, force=force, progress=progress)
    return BanResult(
        output=written.path.name,
        selection=selection,
        replacement=replacement,
        guarantee=guarantee,
        shared_rows=shared_rows and model.is_tied,
        added_bytes=written.added_bytes,
        omitted_files=written.omitted_files,
    )
