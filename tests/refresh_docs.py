"""Regenerate the docs that are derived from the code: python -m tests.refresh_docs"""

import contextlib
import io
import json
from pathlib import Path

from typer.main import get_command

from finecut.cli.main import build_app
from finecut.formats.manifest.schema import Manifest

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def render_command_reference():
    def render_sections(command, command_path):
        if hasattr(command, "commands"):
            return [
                section
                for name, subcommand in sorted(command.commands.items())
                for section in render_sections(subcommand, [*command_path, name])
            ]
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            arguments = [*command_path, "--help"]
            root.main(arguments, "finecut", standalone_mode=False, terminal_width=100)
        return [f"## {' '.join(command_path)}\n\n```\n{stdout.getvalue()}```\n"]

    root = get_command(build_app())
    header = "# Commands\n\nThis page is each command's `--help`.\n"
    return "\n".join([header, *render_sections(root, [])])


if __name__ == "__main__":
    (DOCS_DIRECTORY / "commands.md").write_text(render_command_reference())
    (DOCS_DIRECTORY / "manifest.schema.json").write_text(
        json.dumps(Manifest.model_json_schema(), indent=2) + "\n"
    )
