"""Select the metadata checks for two models, and merge their findings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from finecut.audit.metadata.chat_templates import compare_chat_templates
from finecut.audit.metadata.config import compare_configs
from finecut.audit.metadata.files import (
    find_custom_code,
    find_extra_weight_data,
    find_unrecognized_files,
)
from finecut.audit.metadata.same_format import compare_files, compare_metadata_keys
from finecut.audit.metadata.tokenizers import compare_tokenizers
from finecut.audit.metadata.vocabularies import compare_vocabularies
from finecut.audit.results import Finding
from finecut.formats.checkpoint import Checkpoint
from finecut.formats.errors import FinecutError

MetadataCheck = Callable[[Checkpoint, Checkpoint], Iterator[Finding]]

# Subjects of the literal comparison that a semantic check reports in more detail.
_SUPERSEDED_SUBJECT = re.compile(
    r".*\.jinja|tokenizer\.chat_template.*|tokenizer\.ggml\.(tokens|token_type|suppress_tokens)"
)


def compare_metadata(
    original: Checkpoint, received: Checkpoint, is_converted: bool
) -> list[Finding]:
    """Compare everything except the tensors.

    Converters rewrite keys and files, so a converted model is compared semantically. If the format
    is the same and `is_converted` is False, every literal difference is reported too.
    """
    findings = list(find_extra_weight_data(original, received))
    checks: list[MetadataCheck] = [compare_chat_templates, find_custom_code, compare_vocabularies]
    literal_findings = []
    if original.format == received.format:
        literal_findings = [
            *compare_metadata_keys(original, received),
            *compare_files(original, received, exact=False),
        ]
        if not literal_findings:
            return findings
    if is_converted or original.format != received.format:
        checks += [compare_tokenizers, compare_configs, find_unrecognized_files]
        literal_findings = []
    for check in checks:
        try:
            findings += check(original, received)
        except FinecutError as error:  # One malformed file must not prevent the other checks.
            message = str(error).replace(str(received.path), received.name)
            message = message.replace(str(original.path), original.name)
            findings.append(Finding("tokenizer", message, status="not_compared"))
    reported_subjects = {finding.subject for finding in findings}
    has_semantic_findings = bool(reported_subjects - {"tokenizer"})
    findings += [
        finding
        for finding in literal_findings
        if finding.subject not in reported_subjects
        and not (has_semantic_findings and _SUPERSEDED_SUBJECT.fullmatch(finding.subject))
    ]
    return list(dict.fromkeys(findings))


def compare_adapter_metadata(base: Checkpoint, adapter: Checkpoint) -> list[Finding]:
    """Compare the tokenizer, chat template and code that an adapter's directory may contain."""
    files = {**base.files, **adapter.files}
    del files["adapter_config.json"]
    merged = replace(adapter, files=files, tensors=base.tensors, other_weights={})
    if files.keys() & {"tokenizer.json", "tokenizer.model"}:
        return compare_metadata(base, merged, is_converted=True)
    has_template = merged.vocabulary.chat_template
    template_findings = compare_chat_templates(base, merged) if has_template else ()
    return [*find_custom_code(base, merged), *template_findings]
