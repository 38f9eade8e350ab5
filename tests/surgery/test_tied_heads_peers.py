"""A ban on each tied family, loaded by every runtime that has the family."""

import numpy as np
import pytest
lazy import torch
lazy from llama_cpp import Llama

from finecut.audit.verify.verification import verify
from finecut.formats.errors import FinecutError
from finecut.formats.opening import open_model
from finecut.formats.patch.patch import Patch
from finecut.formats.patch.token_steps import UntieStep
from finecut.formats.writer import write_model
from finecut.surgery.ban import ban
from tests.support import families, tiny
from tests.support.tied_families import TIED_FAMILIES, VOCAB_SIZE, get_auto_class, save_tied_model
from tests.surgery.test_ban import PARIS, compute_mlx_logits

pytestmark = pytest.mark.peers

CASES = [(name, runtime) for name, family in TIED_FAMILIES.items() for runtime in family.runtimes]
CONVERTIBLE_FAMILIES = [name for name, runtime in CASES if runtime == "llama.cpp"]
TOKENS_WITH_WORD = tiny.build_tokenizer().encode("Paris, and Paris lies on").ids
TOKENS_WITHOUT_WORD = tiny.build_tokenizer().encode("The capital of France").ids


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with each family's unedited model."""
    directory = tmp_path_factory.mktemp("tied")
    tokenizer_directory = tiny.write_directory(directory / "tokenizer")
    for name in TIED_FAMILIES:
        save_tied_model(directory / name, name, tokenizer_directory)
    return directory


@pytest.fixture(scope="module")
def ban_results(root):
    return {
        name: ban(
            root / name,
            PARIS,
            root / f"{name}-banned",
            shared_rows=not family.can_untie,
            run_model=False,
        )
        for name, family in TIED_FAMILIES.items()
    }


@pytest.fixture(scope="module")
def converted_root(root, ban_results):
    """`root`, with a GGUF of each original and each banned model."""
    families.convert_to_gguf(
        (root / stem, root / f"{stem}.gguf", *TIED_FAMILIES[name].converter_options)
        for name in CONVERTIBLE_FAMILIES
        for stem in (name, f"{name}-banned")
    )
    return root


def compute_transformers_logits(directory, model_type, token_ids):
    model, info = get_auto_class(model_type).from_pretrained(directory, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    with torch.no_grad():
        return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].numpy()


def compute_llama_logits(path, token_ids):
    model = Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    model.eval(token_ids)
    return model.scores[: len(token_ids)].copy()


def assert_only_banned_logits_changed(before, after, result):
    banned_ids = result.selection.ids
    assert before.shape[1] == VOCAB_SIZE and np.isfinite(before).all()
    # The kernels for a shared and a separate matrix may sum in different orders.
    np.testing.assert_allclose(
        np.delete(after, banned_ids, 1), np.delete(before, banned_ids, 1), atol=1e-6
    )
    np.testing.assert_allclose(
        after[:, banned_ids] - before[:, [result.replacement.id]], 0, atol=1e-6
    )
    assert (np.abs(after - before)[:, banned_ids].max(axis=0) > 1e-3).all()


@pytest.mark.parametrize(("name", "runtime"), CASES)
def test_ban_changes_only_banned_logits(root, ban_results, request, name, runtime):
    token_ids = TOKENS_WITH_WORD if TIED_FAMILIES[name].can_untie else TOKENS_WITHOUT_WORD
    paths = root / name, root / f"{name}-banned"
    if runtime == "transformers":
        assert verify(*paths).passed
        logits = [compute_transformers_logits(path, name, token_ids) for path in paths]
    elif runtime == "mlx-lm":
        logits = [compute_mlx_logits(path, token_ids) for path in paths]
    else:
        request.getfixturevalue("converted_root")
        logits = [compute_llama_logits(f"{path}.gguf", token_ids) for path in paths]
    assert_only_banned_logits_changed(*logits, ban_results[name])


@pytest.mark.parametrize("name", CONVERTIBLE_FAMILIES)
def test_ban_on_converted_gguf_changes_only_banned_logits(converted_root, tmp_path, name):
    paths = converted_root / f"{name}.gguf", tmp_path / "banned.gguf"
    shared_rows = name in ("gemma", "gemma2", "cohere")
    result = ban(paths[0], PARIS, paths[1], shared_rows=shared_rows, run_model=False)
    token_ids = TOKENS_WITHOUT_WORD if shared_rows else TOKENS_WITH_WORD
    logits = [compute_llama_logits(path, token_ids) for path in paths]
    assert_only_banned_logits_changed(*logits, result)


@pytest.mark.parametrize(
    "name", [name for name, family in TIED_FAMILIES.items() if not family.can_untie]
)
def test_untying_is_rejected(root, tmp_path, name):
    with pytest.raises(FinecutError, match=r"`shared_rows`"):
        ban(root / name, PARIS, tmp_path / "out")


@pytest.mark.parametrize(
    "head_name",
    [
        "lm_head.weight",
        "model.lm_head.weight",
        "language_model.lm_head.weight",
        "model.language_model.lm_head.weight",
    ],
)
def test_no_head_name_loads_gemma4_wrapper_in_both_libraries(
    root, tmp_path, monkeypatch, head_name
):
    """If this fails after an upgrade, the restriction on gemma4 can become a `head_names` rule."""
    monkeypatch.setattr(
        "finecut.formats.safetensors.checkpoint.derive_head_name", lambda *_: head_name
    )
    path = write_model(
        open_model(root / "gemma4"), Patch((UntieStep(version=None),)), tmp_path / "out"
    ).path
    if head_name == "language_model.lm_head.weight":
        compute_mlx_logits(path, TOKENS_WITH_WORD)
        with pytest.raises(AssertionError, match=r"missing_keys.*lm_head"):
            compute_transformers_logits(path, "gemma4", TOKENS_WITH_WORD)
    else:
        with pytest.raises(ValueError, match="parameters not in model"):
            compute_mlx_logits(path, TOKENS_WITH_WORD)
