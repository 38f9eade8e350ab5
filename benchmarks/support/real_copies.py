"""Convert and quantize trained models with llama.cpp and mlx-lm, caching in `work_directory`."""

import shutil
import sys

import ml_dtypes  # noqa: F401  Registers bfloat16 with numpy, for safetensors.
from safetensors.numpy import load_file, save_file

from finecut.formats.opening import open_model
from tests.support import programs

HUB_IDS = {
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolbase": "HuggingFaceTB/SmolLM2-135M",
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
# llama.cpp's converter fails on the attention masks in gpt2's checkpoint. Saving it drops them.
_RESAVE_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
for auto_class in (AutoModelForCausalLM, AutoTokenizer):
    auto_class.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def get_model_directory(work_directory, name):
    return open_model(HUB_IDS[name]).path if name in HUB_IDS else work_directory / name


def write_edited_model(work_directory, name, source_name, edit_tensors):
    """Copy the model `source_name`, apply `edit_tensors(tensors)`, and return the copy's `name`."""
    if not (directory := work_directory / name).exists():
        shutil.copytree(get_model_directory(work_directory, source_name), directory)
        tensors = load_file(directory / "model.safetensors")
        edit_tensors(tensors)
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return name


def convert_model(work_directory, name, encoding):
    """Return the path of the model `name` in `encoding`.

    `encoding` is BF16, F32, mlx4, or a llama-quantize type with an optional `-imatrix` suffix.
    """
    source = get_model_directory(work_directory, name)
    path = work_directory / f"{name}-{encoding}{'' if encoding == 'mlx4' else '.gguf'}"
    if path.exists():
        return path
    if encoding == "mlx4":
        options = ["--hf-path", source, "--mlx-path", path, "-q"]
        programs.run_program(sys.executable, "-m", "mlx_lm", "convert", *options)
    elif encoding in ("BF16", "F32"):
        if name == "gpt2":
            resaved = work_directory / "gpt2-resaved"
            programs.run_program(sys.executable, "-c", _RESAVE_SCRIPT, source, resaved)
            source = resaved
        programs.convert_to_gguf(source, path, output_type=encoding.lower())
    else:
        options = []
        if encoding.endswith("-imatrix"):
            options = ["--imatrix", compute_importance_matrix(work_directory, name)]
        unquantized = _convert_losslessly(work_directory, name)
        programs.quantize_gguf(unquantized, path, encoding.removesuffix("-imatrix"), *options)
    return path


def compute_importance_matrix(work_directory, name):
    """Return the path of an importance matrix from 2,048 tokens of English prose."""
    path = work_directory / f"{name}.imatrix.gguf"
    if not path.exists():
        unquantized = _convert_losslessly(work_directory, name)
        text_path = "/usr/share/common-licenses/GPL-3"
        options = ["--chunks", 4, "-c", 512, "--no-ppl", "-o", path]
        programs.run_program("llama-imatrix", "-m", unquantized, "-f", text_path, *options)
    return path


def _convert_losslessly(work_directory, name):
    return convert_model(work_directory, name, "F32" if name == "gpt2" else "BF16")
