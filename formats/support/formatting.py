"""Format counts, sizes, lists and untrusted text for messages."""

from collections.abc import Sequence


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def format_size(byte_count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f} {unit}"
    return pluralize(byte_count, "byte")


def format_list(items: Sequence[str], limit: int = 6) -> str:
    """Join the first `limit` items, and append the count of the others."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + suffix


def truncate_middle(text: str, limit: int) -> str:
    """Cut `text` to about `limit` characters. The middle is where messages quote file content."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def escape_unprintable(text: str, keep: str = "") -> str:
    """Escape each control or invisible character that is not in `keep`."""
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode()
        for char in text
    )
