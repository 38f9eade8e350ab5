"""Read a manifest's edit history, and adapt it to another copy of its original."""

from pathlib import Path

from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.paths import expand_path
from finecut.formats.manifest.digests import hash_array
from finecut.formats.manifest.schema import Edit, Manifest, load_manifest, read_manifest
from finecut.formats.opening import Source, open_model
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import BanStep, UntieStep
from finecut.formats.patch.trigger_steps import GrowStep, TriggerStep


def read_history(source: Source) -> tuple[Manifest, list[Path]]:
    """Return the manifest of a model or a manifest file, and the paths that it was read from."""
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".json":
        path = expand_path(source)
        return load_manifest(path), [path]
    edited = open_model(source, weights=False)
    if manifest := read_manifest(edited):
        return manifest, [edited.path, *edited.inputs]
    raise FinecutError(
        f"{edited.path} has no manifest, so it declares no edit. "
        "Use a model that finecut wrote, or its manifest file."
    )


def is_same_edit(first: Edit, second: Edit) -> bool:
    """Return whether two edits make the same change, regardless of container and encoding."""

    def dump_portable_steps(edit: Edit) -> list[dict[str, object]]:
        steps = (step for step in edit.steps if not isinstance(step, UntieStep))
        return [step.model_dump(exclude={"recording", "recordings"}) for step in steps]

    return dump_portable_steps(first) == dump_portable_steps(second)


def count_shared_edits(manifest: Manifest, model: Checkpoint) -> int:
    """Return the length of the common prefix of the edits in `manifest` and those of `model`."""
    model_manifest = read_manifest(model)
    model_edits = model_manifest.edits if model_manifest else ()
    return [*map(is_same_edit, model_edits, manifest.edits, strict=False), False].index(False)


def requires_untied_head(edit: Edit) -> bool:
    """Return whether `edit` needs a separate LM head.

    Converters tie and untie embeddings, so an edit without an untie step can need one on a copy.
    """
    return any(
        isinstance(step, UntieStep | GrowStep | TriggerStep)
        or (isinstance(step, BanStep) and not step.shared_rows)
        for step in edit.steps
    )


def build_untying_patch(edit: Edit, target: Checkpoint) -> Patch:
    """Return the steps of `edit` for a tied `target`, with an untie step that is valid there.

    A stored untie step is kept only for the container and config.json that it was recorded on,
    where it reproduces the edited files. Any other target gets the current rules and restrictions.
    """
    if not any(isinstance(step, UntieStep) for step in edit.steps):
        return Patch((UntieStep(), *edit.steps))
    config = target.files.get("config.json")
    config_digest = None if config is None else hash_array(config)
    if (target.format, config_digest) == (edit.container, edit.before.files.get("config.json")):
        return edit.patch
    return Patch(tuple(UntieStep() if isinstance(step, UntieStep) else step for step in edit.steps))
