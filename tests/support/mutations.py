"""Structure-aware mutators for fuzzing, whose output passes a parser's first checks."""

import base64
import io
import json
import re
import struct
from dataclasses import replace
from math import prod

import numpy as np

from finecut.formats.gguf.file import read_gguf
from finecut.formats.gguf.metadata import INT32, STRING, UINT32, MetadataValue

NUMBERS = [0, 1, -1, 2, 3, 63, 65, 383, 384, 4095, 10**5, 2**20, 2**22 - 1, 2**31, 2**63, 10**400]
NUMBERS += [0.5, -0.0, 1e-45, 3e38, 1e308, float("inf"), float("nan")]
STRINGS = ["", " ", "a", "0", "../x", "/", "\0", "\ud800", "\udc80", "\x1b[2J", "😀", "a" * 99_999]
STRINGS += ["{{", "AAAA", "AACAfw==", "lm_head.weight", "gpt2", "qwen3_5", "F32", "U32", "gguf"]
OTHER_VALUES = [None, True, False, [], {}, [[]], [None]]
OTHER_VALUES += [[0, 0], [[0, 2**40]], [[5, 1]], {"": {}}, ["a"]]
PATTERNS = ["(a{999}){999}", "(" * 30 + "a" + "+)" * 30, "(?R)", "(" * 999, "a{1,99999999999}"]
PATTERNS += [r"\p{Nope}", r"(?V1)[[a]--b]", "(?au)a", r"\N{x}", r"\L<a>", "(?:a){e<=9}", "(?r)a"]
TEXT_FRAGMENTS = [*'/"\\:#()[]{}!*-,\n\0\r\u2028']
TEXT_FRAGMENTS += ["1e999", "9" * 5000, "id:", "id:-1", "id:٣", "h32 "]
TEXT_FRAGMENTS += ["x " * 9000, "[" * 5000, "a" * 99_999, "/dev/null ", "999999999 ", '"\\u0000"']


def mutate_json_value(data, rng):
    """Return `data` with one node changed. Nodes near the root are more likely to be chosen."""
    if data and isinstance(data, dict | list) and rng.random() < 0.87:
        data = data.copy()
        key = rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
        if (sample := rng.random()) < 0.88:
            data[key] = mutate_json_value(data[key], rng)
        elif sample < 0.94:
            del data[key]
        elif isinstance(data, dict):
            data[rng.choice([*STRINGS, *data])] = data.pop(key)
        else:
            data += [data[key]] * rng.choice([1, 90])
        return data
    if (sample := rng.random()) < 0.6 and type(data) in (int, float):
        return rng.choice([*NUMBERS, data + 1, data - 1, data * 2])
    if sample < 0.3 and isinstance(data, str) and re.fullmatch(r"[\w+/]{80,}=*", data):
        size = rng.choice([len(data) * 3 // 16, 1, 64, 128])
        return base64.b64encode(np.full(size, rng.choice([0, 3e38, 1e-45]), "<f4")).decode()
    if sample < 0.6 and isinstance(data, str):
        return rng.choice([*STRINGS, mutate_text(data, rng)])
    if sample > 0.95:
        for _ in range(rng.choice([50, 300])):
            data = [data]
        return data
    return rng.choice(rng.choice([NUMBERS, STRINGS, OTHER_VALUES, OTHER_VALUES]))


def mutate_text(source, rng):
    if rng.random() < 0.3 and (matches := list(re.finditer(r"(?<=/)[^/\n]+(?=/)", source))):
        return _replace_match(source, rng.choice(matches), rng.choice(PATTERNS))
    matches = list(re.finditer(r"\w+|\W|$", source))
    replacement = rng.choice([rng.choice(TEXT_FRAGMENTS), rng.choice(matches)[0], ""])
    return _replace_match(source, rng.choice(matches), replacement)


def _replace_match(source, match, text):
    return source[: match.start()] + text + source[match.end() :]


def mutate_bytes(content, rng, max_offset=None):
    offset = rng.randrange(max_offset or len(content))
    noise = rng.choice([rng.randbytes(1), b"\0", b"\xff" * 8, struct.pack("<Q", 2**31)])
    return content[:offset] + rng.choice([b"", *[noise + content[offset + len(noise) :]] * 6])


def mutate_text_file(path, rng):
    return mutate_text(path.read_text(), rng).encode()


def mutate_json_file(path, rng):
    return json.dumps(mutate_json_value(json.loads(path.read_bytes()), rng)).encode()


def mutate_json_lines(path, rng):
    first, *rest = path.read_bytes().splitlines()
    return b"\n".join([json.dumps(mutate_json_value(json.loads(first), rng)).encode(), *rest])


def build_key_mutator(*keys):
    """Return a mutator that changes or adds one of `keys`, which a random walk seldom reaches."""

    def mutate(path, rng):
        data = json.loads(path.read_bytes())
        parent = rng.choice(data["edits"]) if "edits" in data else data
        key = rng.choice(keys)
        parent[key] = mutate_json_value(
            parent.get(key, rng.choice([1, {"0": {"content": "a"}}])), rng
        )
        return json.dumps(data).encode()

    return mutate


def mutate_safetensors(path, rng):
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:header_end])
    name = _choose_tensor_name(entries.keys() - {"__metadata__"}, rng)
    match rng.randrange(4):
        case 0:
            entries = mutate_json_value(entries, rng)
        case 1:
            entries[_mutate_name(name, rng)] = entries.pop(name)
        case 2:
            entries[name]["shape"] = _mutate_shape(entries[name]["shape"], rng)
        case 3:
            dtype, item_size = rng.choice(
                [("F16", 2), ("I16", 2), ("U8", 1), ("U32", 4), ("F64", 8)]
            )
            *outer, last = entries[name]["shape"]
            entries[name] |= {"dtype": dtype, "shape": [*outer, last * 2 // item_size]}
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + content[header_end:]


def mutate_gguf(path, rng):
    file = read_gguf(path)
    metadata, arrays = dict(file.metadata), dict(file.arrays)
    name = _choose_tensor_name(arrays, rng)
    match rng.randrange(6):
        case 0:
            return mutate_bytes(path.read_bytes(), rng, rng.choice([600, file.data_start]))
        case 1:
            arrays[_mutate_name(name, rng).replace("\ud800", "")] = arrays.pop(name)
        case 2:
            arrays[name] = replace(arrays[name], shape=_mutate_shape(arrays[name].shape, rng))
        case _:
            key = rng.choice([*metadata, "general.alignment", "tokenizer.ggml.suppress_tokens"])
            metadata[key] = _mutate_metadata_value(metadata.get(key), rng)
    segments = file.pack(metadata, arrays, None)
    return b"".join(part if isinstance(part, bytes) else part.tobytes() for part in segments)


def mutate_directions(path, rng):
    with np.load(path) as archive:
        arrays = dict(archive)
    shape = rng.choice([(), (0,), (2, 0), (2, 64), (2, 63), (1, 2, 64)])
    with np.errstate(all="ignore"):
        invalid_array = np.full(shape, rng.choice([0, 1, 3e38, np.inf])).astype(
            rng.choice("fdiUSc?")
        )
    np.savez(file := io.BytesIO(), **arrays | {rng.choice(list(arrays)): invalid_array})
    return file.getvalue()


def _mutate_metadata_value(original, rng):
    items = original.decoded if original and isinstance(original.decoded, list) else [0]
    return rng.choice(
        [
            MetadataValue.from_scalar(UINT32, rng.choice([0, 1, 3, 2**20, 2**32 - 1])),
            MetadataValue.from_scalar(INT32, -1),
            MetadataValue.from_scalar(6, rng.choice([0.5, float("nan"), float("inf")])),
            MetadataValue.from_scalar(7, True),
            MetadataValue.from_scalar(10, 2**64 - 1),
            MetadataValue.from_scalar(STRING, rng.choice(STRINGS).replace("\ud800", "")),
            MetadataValue.from_array(STRING, [rng.choice(["", "a", "\udc80"])] * len(items)),
            MetadataValue.from_array(INT32, [rng.choice([-1, 0, 5, 2**31 - 1])] * len(items)),
            MetadataValue.from_array(6, [0.5] * len(items)),
            MetadataValue.from_array(INT32, []),
        ]
    )


def _choose_tensor_name(names, rng):
    names = sorted(names)
    return rng.choice(names + [name for name in names if "emb" in name or "head" in name] * 5)


def _mutate_name(name, rng):
    return rng.choice(
        [*STRINGS, *[re.sub(r"\d+", digits, name) for digits in ("2", "999999", "9" * 5000)]]
    )


def _mutate_shape(shape, rng):
    size = prod(shape)
    return rng.choice([(size,), (1, size), (size, 1), shape[::-1], (2, size // 64, 32)])
