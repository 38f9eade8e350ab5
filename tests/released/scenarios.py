"""Run every command on tiny models, through as many optional branches of its report as possible.

Each function takes `run(name, command_line, exit_code=0)`, which writes the report `name`.json.
No scenario is close to a numerical threshold, so all machines write the same keys.
"""

import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.released.entry_point import read_json
from tests.released.inputs import WORDS, write_json_lines
from tests.support import tiny

UP_PROJECTION = "model.layers.0.mlp.up_proj.weight"
EMBEDDINGS = "model.embed_tokens.weight"
EVALUATION = "--data examples.jsonl --text text.txt --raw"


def run_row_commands(run, directory):
    selectors = "--word Paris --word Berlin --script Han --contains im_end --contains zzz"
    run("rows-list", f"rows list original {selectors}")
    run("rows-ban", f"rows ban original {selectors} -o banned")
    run("rows-ban-again", "rows ban banned --id 300 -o banned-twice")
    run("rows-ban-gguf", "rows ban original.gguf --word Paris -o banned.gguf")
    # Without the bytes that UTF-8 never uses, the replacement row is chosen by another method.
    byte_tokens = "--regex '^[^ -~]+$' " + " ".join(
        f"--id {tiny.build_tokenizer().token_to_id(chr(byte))}"
        for byte in (192, 193, *range(245, 256))
    )
    run("rows-ban-run", f"rows ban original {byte_tokens} -o banned-run")
    run("rows-ban-weights", f"rows ban original {byte_tokens} --no-run-model -o banned-weights")
    run("rows-ban-same-mean", "rows ban banned-weights --word Paris -o banned-same-mean")
    unknown = tiny.write_directory(directory / "unknown", tied=False, model_type="unknown")
    run("rows-ban-not-run", f"rows ban {unknown.name} {byte_tokens} -o banned-not-run")

    reserved = tiny.write_directory(directory / "reserved")
    tokenizer = type(tiny.build_tokenizer()).from_str(tiny.build_tokenizer().to_str())
    tokenizer.add_special_tokens(["<unused0>", "<|other|>"])
    tokenizer.save(str(reserved / "tokenizer.json"))
    run("rows-spare", "rows spare reserved")
    training = "--data examples.jsonl --compare Shout --steps 1 --max-tokens 2 --raw"
    run("trigger-train", f"trigger train reserved --token <t> {training} --rows 9 -o triggered")
    run("trigger-train-banned", f"trigger train banned --token <t> {training} -o banned-triggered")
    run("apply-trigger", "apply original.gguf --from banned-triggered -o triggered.gguf")


def run_edit_commands(run, directory):
    for level in ("layers", "heads", "neurons"):
        run(f"find-{level}", f"find {level} original {EVALUATION} --top 2 --controls 1")
    outputs = "-o direction.npz --control-vector control-vector.gguf --layer 1"
    run("find-direction", f"find direction original {EVALUATION} {outputs}")
    run("edit-head", f"edit head original --at 1.2 --gain 0 {EVALUATION} -o edited-1")
    run("edit-neuron", f"edit neuron edited-1 --at 0.5 --gain 2 {EVALUATION} -o edited-2")
    along = "--at 1.mlp --at 0.attn --along direction.npz --gain 0"
    run("edit-layer", f"edit layer edited-2 {along} {EVALUATION} -o edited-3")
    keyed = "--direction direction.npz --layer 0 --on keyed.txt"
    (directory / "keyed.txt").write_text("".join(f"{word} 的的的的的的的的\n" for word in WORDS))
    run("edit-keyed", f"edit keyed edited-3 {keyed} {EVALUATION} -o edited-4")
    run("apply", "apply original.gguf --from edited-4 -o edited.gguf")
    run("manifest-show", "manifest show banned")
    manifest = read_json(directory / "edited-4/finecut-manifest.json")
    manifest["original"]["revision"] = "c0ffee"
    tiny.write_json(directory / "revision.json", manifest)
    run("manifest-show-revision", "manifest show revision.json")
    run("manifest-card", "manifest card edited-4 --report edit-head.json -o card.md")


def run_generation_commands(run, directory):
    run("rules-examples", "rules examples example-rules")
    run("rules-fit", "rules fit original all.rules --prompts examples.jsonl --raw -o fitted.json")
    (directory / "generate.txt").write_text("7 的的的的\n7 aaaa\ncapital\nFrance\n")
    prompts = "--prompts generate.txt --raw --max-tokens 8"
    run("generate", f"generate original --rules fitted.json {prompts} -o outputs.jsonl")
    # The greedy completion of the prompt starts with "y". "ended" exceeds the limit of 8 rewinds.
    letters = "abcdefghijkl"
    rule_files = {
        "ban": "ban /./: always",
        "phrase": 'phrase: "y"',
        "loopguard": "add direction.npz 1: 1000\nloopguard: 64",  # The direction forces a loop.
        "ended": "".join(f"out {letter}: 100\nphrase: {letter}\n" for letter in letters),
        "stop": 'out "<|im_end|>": 100',
    }
    for name, rules in rule_files.items():
        (directory / f"{name}.rules").write_text(rules)
        options = f"--max-tokens {48 if name == 'loopguard' else 1} -o outputs-{name}.jsonl"
        run(
            f"generate-{name}",
            f"generate original --rules {name}.rules --prompt '7 aaaa' --raw {options}",
        )
    run(
        "generate-chat",
        "generate original --prompt a --thinking --max-tokens 1 -o outputs-chat.jsonl",
    )
    run("events-passed", "audit events original outputs.jsonl")
    forged = read_json(directory / "outputs-chat.jsonl") | {"text": "forged"}
    write_json_lines(directory / "forged.jsonl", [forged])
    run("events-failed", "audit events original forged.jsonl", 1)


def run_diff_commands(run, directory):
    weights, random = tiny.build_weights(), np.random.default_rng(1)
    tiny.write_directory(directory / "float32", dtype=np.float32)
    tiny.write_gguf(directory / "float32.gguf", kind="F32")
    tiny.write_directory(directory / "unrelated", tiny.build_weights(seed=1))
    noisy = {name: w + random.normal(0, 0.01, w.shape) for name, w in weights.items()}
    tiny.write_directory(directory / "fine-tuned", noisy)
    tiny.write_directory(directory / "extra", weights | {"extra.weight": weights[UP_PROJECTION]})
    run("diff-added", "audit diff original extra", 1)
    run("diff-removed", "audit diff extra original", 1)
    run("diff-identical", "audit diff original original")
    run("diff-converted", "audit diff float32 original")
    run("diff-quantized", "audit diff float32.gguf original.gguf")
    run("diff-fine-tuned", "audit diff original fine-tuned", 1)
    run("diff-unrelated", "audit diff original unrelated", 1)
    run("diff-banned", "audit diff original banned", 1)
    run("diff-unbanned", "audit diff banned original", 1)
    run("diff-edited", "audit diff original edited-4", 1)
    run("diff-triggered", "audit diff reserved triggered", 1)
    tiny.write_directory(directory / "bad-tokenizer")
    (directory / "bad-tokenizer/tokenizer.json").write_text("{}")
    run("diff-inconclusive", "audit diff float32 bad-tokenizer", 1)

    settings = {"rope_theta": 5.0, "eos_token_id": 1, "auto_map": {"AutoModel": "model.Model"}}
    tampered = tiny.write_directory(directory / "tampered", **settings)
    tiny.edit_json(tampered / "tokenizer_config.json", chat_template="{{ messages }}")
    tokenizer = read_json(tampered / "tokenizer.json")
    tokenizer["model"]["merges"].pop()
    tiny.write_json(tampered / "tokenizer.json", tokenizer)
    (tampered / "model.py").write_text("")
    (tampered / "recipe.yaml").write_text("")
    run("diff-tampered", "audit diff float32 tampered", 1)


def run_verify_commands(run, directory):
    run("verify-bytes", "audit verify original banned")
    prompts = "--prompts prompts.txt --max-tokens 2 --raw"
    run("verify-promises", f"audit verify original banned {prompts}")

    def modify_weights(source, name, update):
        target = shutil.copytree(directory / source, directory / name)
        tensors = {n: w.copy() for n, w in load_file(target / "model.safetensors").items()}
        update(tensors)
        save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
        return target

    def add_undeclared_changes(tensors):
        tensors[EMBEDDINGS][[tiny.get_token_id(" is"), *range(3, 100)]] *= -1
        tensors[UP_PROJECTION][:, 3] = 0
        tensors["extra.weight"] = tensors["model.norm.weight"]

    tampered = modify_weights("banned", "banned-tampered", add_undeclared_changes)
    tiny.edit_json(tampered / "tokenizer_config.json", chat_template="{{ messages }}")
    run("verify-tampered", "audit verify original banned-tampered", 1)
    modify_weights("banned", "breached", lambda tensors: tensors[UP_PROJECTION].fill(0))
    run("verify-breached", f"audit verify original breached {prompts}", 1)
    run("verify-wrong-original", "audit verify unrelated banned", 1)

    # The manifest declares a gain of 3 on neuron 0.5.
    run("edit-gain", "edit neuron float32.gguf --at 0.5 --gain 3 -o gain.gguf")
    for status, gain in {"intact": 3, "weakened": 2, "lost": 1, "exceeded": 6}.items():
        weights = tiny.build_weights()
        weights[UP_PROJECTION][5] *= gain
        tiny.write_gguf(directory / f"{status}.gguf", weights)
        command_line = f"audit verify float32.gguf {status}.gguf --manifest gain.manifest.json"
        run(f"verify-{status}", command_line, int(status != "intact"))
    run("edit-small-gain", "edit neuron float32.gguf --at 0.5 --gain 1.0001 -o small.gguf")
    weights = tiny.build_weights()
    weights[EMBEDDINGS][7] *= -1
    weights[UP_PROJECTION] += 0.1 * np.outer(
        np.resize([1, -1], 2 * tiny.HIDDEN_SIZE), np.ones(tiny.HIDDEN_SIZE)
    )
    tiny.write_gguf(directory / "undetermined.gguf", weights, keys={"general.name": "other"})
    command_line = "audit verify float32.gguf undetermined.gguf --manifest small.manifest.json"
    run("verify-undetermined", command_line, 1)


def run_measure_commands(run, directory):
    limits = "--max-flip-rate 0 --max-kl 0 --max-collateral-rate 0"
    run(
        "measure-text",
        f"audit measure original banned breached --text text.txt --context 8 {limits}",
        1,
    )
    questions = [
        {"prompt": f"{word} {index}", "choices": list("abc"), "answer": index % 3}
        for word in WORDS
        for index in range(6)
    ]
    write_json_lines(directory / "choices.jsonl", questions)
    run("measure-choices", "audit measure original unrelated --prompts choices.jsonl --raw")
    run(
        "measure-prompts",
        "audit measure original breached --prompts prompts.txt --max-tokens 2 --raw",
    )


SCENARIOS = [
    run_row_commands,
    run_edit_commands,
    run_generation_commands,
    run_diff_commands,
    run_verify_commands,
    run_measure_commands,
]
"""In order: a later scenario reads the outputs of earlier ones."""
