"""Read user-supplied text files: prompts, token lists and rules."""

from pathlib import Path

from finecut.formats.errors import FinecutError
from finecut.formats.io.paths import expand_path

MAX_CHARACTERS = 250_000_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


def read_text(path: Path) -> str:
    """Return the file's text, without a byte order mark and with every line ending as `\\n`."""
    chunks, length = [], 0
    try:
        with expand_path(path).open(encoding="utf-8-sig") as file:
            # Read in chunks, so that a model file passed by mistake is rejected at its first bytes.
            while chunk := file.read(1 << 20):
                if "\0" in chunk:
                    raise FinecutError(
                        f"{path} is not UTF-8 text: it contains a null character. "
                        "Save it as UTF-8, without null characters."
                    )
                if (length := length + len(chunk)) > MAX_CHARACTERS:
                    raise FinecutError(
                        f"{path} has over {MAX_CHARACTERS:,} characters. Give a part of it."
                    )
                chunks.append(chunk)
    except OSError as error:
        raise FinecutError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise FinecutError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return "".join(chunks)


def read_lines(path: Path) -> list[tuple[int, str]]:
    return split_lines(read_text(path))


def split_lines(text: str) -> list[tuple[int, str]]:
    """Return the 1-based number and the text of each non-blank line, without trailing space."""
    # Concatenated files can have a byte order mark at the start of each original file.
    lines = enumerate(text.replace("\n\ufeff", "\n").split("\n"), start=1)
    return [(number, line.rstrip()) for number, line in lines if line.strip()]
