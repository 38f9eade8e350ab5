"""The direction file, which `find direction` writes, and edits and steering rules read."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from finecut.formats.errors import FinecutError
from finecut.formats.io.paths import expand_path
from finecut.formats.io.validation import check_version
from finecut.formats.outputs.file import DIRECTIONS, FileOutput
from finecut.formats.quantization.encoding import Floats
from finecut.formats.support.result_repr import format_result_repr

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 256 << 20
"""The limit after decompression. 200 layers with a hidden size of 20,000 take 16 MB."""


@dataclass(frozen=True, eq=False)
class Directions:
    model: str
    """The name of the model that they were computed on."""
    vectors: Floats
    """`[layer, hidden_size]`. Row N is the mean output of layer N on positive examples, minus that
    on negative ones. It is not normalized, so a gain of 1 shifts one mean onto the other."""

    __repr__ = format_result_repr

    def get_vector(self, layer: int) -> Floats:
        if not 0 <= layer < len(self.vectors):
            raise FinecutError(
                f"There is no direction for layer {layer}. "
                f"Choose a layer from 0 to {len(self.vectors) - 1}."
            )
        vector: Floats = self.vectors[layer]
        return vector

    def check_shape(self, model_name: str, layer_count: int, hidden_size: int) -> None:
        """Reject a model of another shape. Names are not compared, so a quantized copy passes."""
        if self.vectors.shape != (layer_count, hidden_size):
            row_count, column_count = self.vectors.shape
            raise FinecutError(
                f"The directions were computed on {self.model}, with {row_count} layers and hidden "
                f"size {column_count}, but {model_name} has {layer_count} layers and hidden size "
                f"{hidden_size}. Run `finecut find direction` on {model_name}."
            )


def is_bounded(values: Floats) -> bool:
    """Return whether products of `values` with a model's values cannot overflow float32."""
    return bool((np.abs(values) < 1e15).all())


def save_directions(path: Path, directions: Directions) -> None:
    """Write an .npz file. The same directions give the same bytes."""
    archive = io.BytesIO()
    np.savez(
        archive,
        format_version=np.array(FORMAT_VERSION, "<i4"),
        model=np.array(directions.model),
        vectors=np.ascontiguousarray(directions.vectors, "<f4"),
    )
    FileOutput(path, DIRECTIONS).write(archive.getvalue())


def load_directions(path: Path) -> Directions:
    path = expand_path(path)
    format_error = FinecutError(
        f"{path} is not a direction file. Write one with `finecut find direction`."
    )
    try:
        # zipfile would read a device to its end.
        if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
            raise format_error
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if (
                archive.zip is None
                or sum(member.file_size for member in archive.zip.infolist()) > _MAX_FILE_BYTES
            ):
                raise format_error
            check_version(path, int(archive["format_version"]), FORMAT_VERSION)
            model, vectors = str(archive["model"]), np.asarray(archive["vectors"], np.float32)
    except OSError as error:
        raise FinecutError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except FinecutError:
        raise
    except Exception:  # zipfile, its codecs and NumPy raise many types for a corrupt file.
        raise format_error from None
    if vectors.ndim != 2 or not vectors.size or not is_bounded(vectors):
        raise format_error
    return Directions(model, vectors)
