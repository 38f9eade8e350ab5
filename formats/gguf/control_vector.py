"""Export directions as a control vector for llama.cpp's `--control-vector`."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import gguf

from finecut.formats.architectures import check_layer_index, find_family, get_layer_count
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError
from finecut.formats.io.directions import Directions
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.file import CONTROL_VECTOR, FileOutput


def check_control_vector_layers(model: Checkpoint, layers: Iterable[int]) -> None:
    """Reject a layer that the model lacks, and layer 0, which llama.cpp does not support."""
    for layer in layers:
        check_layer_index(model, layer)
        if layer == 0:
            raise FinecutError(
                f"llama.cpp cannot add a control vector at layer {layer} of this model. "
                f"Choose a layer from 1 to {get_layer_count(model) - 1}."
            )


def save_control_vector(
    path: Path, model: Checkpoint, directions: Directions, layers: Iterable[int]
) -> None:
    """Write the directions of `layers` to `path`. llama.cpp adds each to its layer's output."""
    check_control_vector_layers(model, layers := sorted(set(layers)))
    family, buffer = find_family(model), io.BytesIO()
    writer = gguf.GGUFWriter(None, "controlvector")
    writer.add_string("controlvector.model_hint", family.gguf if family else model.architecture)
    writer.add_int32("controlvector.layer_count", len(layers))
    for layer in layers:
        writer.add_tensor(f"direction.{layer}", directions.get_vector(layer))
    writer.fout, writer.state = [cast("io.BufferedWriter", buffer)], gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    # GGUFWriter writes tensor data with NumPy's `tofile`, which needs a file descriptor.
    for data in (*(directions.get_vector(layer).tobytes() for layer in layers), b""):
        writer.write_padding(buffer, buffer.tell())
        buffer.write(data)
    with claim_outputs(output := FileOutput(path, CONTROL_VECTOR), inputs=[model]):
        output.write(buffer.getvalue())
