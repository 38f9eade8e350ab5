"""The example rule files that are included in the package."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from finecut.formats.io.atomic_write import publish_outputs, stage_output
from finecut.formats.outputs.claims import claim_outputs
from finecut.formats.outputs.directory import DirectoryOutput
from finecut.formats.support.result_repr import format_result_repr


@dataclass(frozen=True)
class ExampleFiles:
    rules: dict[str, str]
    """The description in the first line of each rule file, by file name."""
    prompts: tuple[str, ...]
    """The names of the prompt files."""

    __repr__ = format_result_repr


def copy_examples(output_directory: Path | str) -> ExampleFiles:
    """Copy the example rule files and their prompt files into a new directory."""
    output = DirectoryOutput(output_directory)
    examples = sorted((files("finecut.recipes") / "data").iterdir(), key=lambda file: file.name)
    with claim_outputs(output), stage_output(output.path) as staging_directory:
        (staging_directory / output.path.name).mkdir()
        for file in examples:
            (staging_directory / output.path.name / file.name).write_bytes(file.read_bytes())
        publish_outputs(staging_directory, [f"{output.path.name}/{file.name}" for file in examples])
    descriptions = {
        file.name: file.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for file in examples
        if file.name.endswith(".rules")
    }
    prompt_names = tuple(file.name for file in examples if file.name not in descriptions)
    return ExampleFiles(descriptions, prompt_names)
