"""Write the models, prompts and rule files that the commands in these tests read."""

import json

from tests.support import tiny

WORDS = ["capital", "France", "Seine", "user", "assistant", "end", "lies", "asks"]
# One action of each kind, and each input that `rules fit` learns.
RULES = """\
probe word: before / [a-z]/
in han: prompt labels.jsonl 0
in start: text /^$/
insert "^": start
insert "~": word
out xyz: 100*han
ban /[A-Z]/: !han
add direction.npz 1: 0.5*han
phrase: "a"
loopguard: 64
"""


def write_inputs(directory):
    """Write the tiny model as `original` and `original.gguf`, and text inputs beside it."""
    tiny.write_directory(directory / "original")
    tiny.write_gguf(directory / "original.gguf")
    (directory / "text.txt").write_text(tiny.TEXT[:88])
    (directory / "prompts.txt").write_text("".join(f"{word}\n" for word in WORDS))
    (directory / "all.rules").write_text(RULES)
    answers = {"positive": " Paris", "negative": " the", "completion": " Paris is the end"}
    write_json_lines(directory / "examples.jsonl", [{"prompt": w, **answers} for w in WORDS])
    labels = [{"prompt": f"{n} {c * 4}", "label": c == "的"} for n in range(6) for c in "a的"]
    write_json_lines(directory / "labels.jsonl", labels)
    return directory


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
