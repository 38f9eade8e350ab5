"""Render a report as one HTML page without scripts or external resources."""

import html
from pathlib import Path
from typing import Any

lazy import jinja2

from finecut.formats.outputs.file import PAGE, FileOutput
from finecut.formats.support.formatting import escape_unprintable, pluralize


def render_page(package: str, template_name: str, **values: Any) -> str:
    """Render a template in the data directory of `package`. Every value is escaped.

    The template extends `page.html.jinja`, in formats/data/.
    """
    loaders = [jinja2.PackageLoader(name, "data") for name in (package, "finecut.formats")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_invisible_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": lambda value: f"{100 * value:.3g}%", "pluralize": pluralize}
    return environment.get_template(template_name).render(**values)


def write_page(path: Path | str, page: str) -> None:
    FileOutput(path, PAGE).write(page.encode())


def embed_page(page: str) -> str:
    """Wrap a page for `_repr_html_`. The frame keeps its styles out of the notebook."""
    style = "width: 100%; height: 40em; border: 0"
    return f'<iframe sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _escape_invisible_characters(value: Any) -> Any:
    """Escape the characters that could hide or reorder the text around them."""
    if type(value) is not str:
        return value
    return escape_unprintable(value, keep="\n\t")
