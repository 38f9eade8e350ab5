"""Flatten JSON documents and JSON Schemas into lines such as `tensors[].status = "changed"`."""

import json
import re

# Objects whose keys are data, such as file names.
MAPPING_PATH = re.compile(r"insertions|readouts|directions|edits\[\]\.(before|after)\.files")
# Values that a program would compare with a constant.
ENUM_PATH = re.compile(
    r"(.*\.)?(report|format|format_version|verdict|status|compared|subject|role|encoding|engine"
    r"|method|sink_method|op|kind|container|reason|source|finish|level)"
    r"|unit|storage|promises\[\]\.name"
)


def flatten_document(value, path=""):
    """Yield each key path in `value`, and each enumerated value."""
    if isinstance(value, dict):
        for key, child in value.items():
            child_path = _join_path(path, "*" if MAPPING_PATH.fullmatch(path) else key)
            yield child_path
            yield from flatten_document(child, child_path)
    elif isinstance(value, list):
        for child in value:
            yield from flatten_document(child, f"{path}[]")
    elif ENUM_PATH.fullmatch(path):
        yield f"{path} = {json.dumps(value)}"


def flatten_schema(schema, definitions, path=""):
    """Yield each key path and enumerated value that `schema` allows. Class names are omitted."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path} = {json.dumps(value)}"
    for variant in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from flatten_schema(variant, definitions, path)
    for item in filter(None, (schema.get("items"), *schema.get("prefixItems", ()))):
        yield from flatten_schema(item, definitions, f"{path}[]")
    properties = dict(schema.get("properties", {}))
    if isinstance(schema.get("additionalProperties"), dict):
        properties["*"] = schema["additionalProperties"]
    for key, child in properties.items():
        yield _join_path(path, key)
        yield from flatten_schema(child, definitions, _join_path(path, key))


def _join_path(path, key):
    return f"{path}.{key}" if path else key
