"""Compute the difference between two versions of a weight, and the error to expect in it."""

from dataclasses import dataclass

import numpy as np

from finecut.audit.tensors.error_model import ErrorModel, get_error_model, is_quantized
from finecut.audit.tensors.quantizer_artifacts import apply_quantizer_artifacts
from finecut.audit.tensors.views import RowIndices, WeightPair, WeightView
from finecut.formats.quantization.encoding import Floats


@dataclass(frozen=True, eq=False)
class Residual:
    """A subset of a weight's rows, in canonical order."""

    original: Floats
    error: Floats
    """The received values minus the original ones."""
    deviation: Floats
    """The expected root-mean-square error of each value."""

    @property
    def z_scores(self) -> Floats:
        """Errors in units of `deviation`. Their mean square is about 1 for unedited weights."""
        return self.error / self.deviation


def list_error_sources(pair: WeightPair) -> list[tuple[WeightView, ErrorModel | None]]:
    """Return the views whose rounding error matters, with their error models, coarsest last.

    The rounding of a float type is negligible if the other view is quantized.
    """
    views = [view for view in pair.views if is_quantized(view.tensor.encoding)] or [pair.received]
    sources = [(view, get_error_model(view.tensor.encoding)) for view in views]
    return sorted(sources, key=lambda source: source[1].block_error if source[1] else 0)


def compute_residual(
    pair: WeightPair, rows: RowIndices, correct_artifacts: bool = False
) -> Residual:
    """`correct_artifacts` removes quantizer artifacts from the error, at several times the cost."""
    values = {view: view.read(rows) for view in pair.views}
    original, sources = values[pair.original], list_error_sources(pair)
    # The more precise view is the better estimate of the quantizer's input.
    reference = values[pair.received if sources[-1][0] is pair.original else pair.original]
    if correct_artifacts and any(model and model.uses_imatrix for _, model in sources):
        # Fitting the scale to one important value can also enlarge a block and its step size.
        reference = np.maximum(np.abs(original), np.abs(values[pair.received]))

    deviation = None
    for view, error_model in sources:
        assert error_model is not None
        tensor_slice = view.tensor_slice
        term = tensor_slice.reorder_columns(
            error_model.compute_deviation(tensor_slice.restore_column_order(reference))
        )
        deviation = term if deviation is None else np.sqrt(deviation**2 + term**2)
    assert deviation is not None

    for view, error_model in reversed(sources if correct_artifacts else []):
        assert error_model is not None
        tensor_slice = view.tensor_slice
        other_view = pair.original if view is pair.received else pair.received
        corrected = apply_quantizer_artifacts(
            error_model,
            source=tensor_slice.restore_column_order(values[other_view]),
            quantized=tensor_slice.restore_column_order(values[view]),
        )
        values[other_view] = tensor_slice.reorder_columns(corrected)
    return Residual(original, values[pair.received] - values[pair.original], deviation)
