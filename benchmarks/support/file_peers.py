"""Baselines for `rows ban` and `audit diff`, written directly on safetensors, gguf-py and numpy.

python -m benchmarks.support.file_peers (copy | rewrite | compare) PATH PATH (sha256 | blake3)
"""

import hashlib
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

# The whole process is timed, so each baseline imports only the libraries that it uses.
lazy import gguf
lazy import numpy as np
lazy from blake3 import blake3
lazy from safetensors import safe_open
lazy from safetensors.numpy import load_file, save_file

from benchmarks.support.timing import list_files

CHUNK_BYTES = 1 << 20


def hash_files(model_path, algorithm):
    for path in list_files(model_path):
        if algorithm == "blake3":
            print(blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest())
        else:
            with path.open("rb") as file:
                print(hashlib.file_digest(file, algorithm).hexdigest())


def copy_model(source, output, algorithm):
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, output)
    hash_files(output, algorithm)


def rewrite_model(source, output, algorithm):
    """Untie the LM head, copy one of its rows over two others, and hash the output."""
    (_rewrite_safetensors if source.is_dir() else _rewrite_gguf)(source, output)
    hash_files(output, algorithm)


def _build_banned_head(embedding):
    lm_head = embedding.copy()
    lm_head[[1000, 2000]] = lm_head[124]
    return lm_head


def _rewrite_safetensors(source, output):
    import_module("ml_dtypes")  # Registers bfloat16 with numpy, for safetensors.
    output.mkdir()
    weight_map = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    embedding_name = next(name for name in weight_map if "embed_tokens" in name)
    for path in list_files(source):
        if path.name != weight_map[embedding_name]:
            shutil.copyfile(path, output / path.name)  # Only one shard changes.
            continue
        tensors = load_file(path)
        with safe_open(path, "numpy") as shard:
            tensors["lm_head.weight"] = _build_banned_head(tensors[embedding_name])
            save_file(tensors, output / path.name, metadata=shard.metadata())


def _rewrite_gguf(source, output):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(output, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            element_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(key, field.contents(), field.types[0], sub_type=element_type)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        if tensor.name == "token_embd.weight":
            lm_head = _build_banned_head(tensor.data)
            writer.add_tensor("output.weight", lm_head, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare_models(original, received, algorithm):
    """Hash both models, then print the offset of each chunk that differs. No header is parsed."""
    hash_files(original, algorithm)
    hash_files(received, algorithm)
    for paths in zip(list_files(original), list_files(received), strict=True):
        original_bytes, received_bytes = (
            np.memmap(path, np.uint8, "r").view(np.ndarray) for path in paths
        )
        for offset in range(0, len(original_bytes), CHUNK_BYTES):
            chunk = slice(offset, offset + CHUNK_BYTES)
            if not np.array_equal(original_bytes[chunk], received_bytes[chunk]):
                print(paths[0].name, offset)


if __name__ == "__main__":
    name, first_path, second_path, algorithm = sys.argv[1:]
    baselines = {"copy": copy_model, "rewrite": rewrite_model, "compare": compare_models}
    baselines[name](Path(first_path), Path(second_path), algorithm)
