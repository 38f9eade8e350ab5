"""Run llama.cpp's converter on several tiny models in one process, since torch is slow to load."""

import json
import sys

llama_cpp_source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, llama_cpp_source)

import convert_hf_to_gguf  # noqa: E402
from conversion import base, gemma, phi  # noqa: E402

# The converter recognizes only published tokenizers, and expects SentencePiece for these families.
base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
gemma.Gemma2Model.set_vocab = phi.Phi3MiniModel.set_vocab = base.TextModel._set_vocab_gpt2
gemma.GemmaModel.set_vocab = gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2

# The converter reads `rotary_pct`, which transformers 5 renames when it loads config.json.
load_hparams = base.ModelBase.load_hparams
base.ModelBase.load_hparams = staticmethod(
    lambda directory, *args, **kwargs: (
        json.loads((directory / "config.json").read_text())
        | load_hparams(directory, *args, **kwargs)
    )
)

for directory, output, *options in jobs:
    sys.argv = ["convert", directory, "--outfile", output, "--outtype", "f32", *options]
    convert_hf_to_gguf.main()
