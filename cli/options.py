"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_MODEL_HELP = "A safetensors directory, a GGUF file, or a hub id: org/name[@revision][/file.gguf]."

ModelArgument = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
OriginalArgument = Annotated[str, Argument(metavar="ORIGINAL", help=_MODEL_HELP)]
ReceivedArgument = Annotated[
    str, Argument(metavar="RECEIVED", help="The model to check, in the same forms.")
]

OutputOption = Annotated[
    Path, Option("--output", "-o", metavar="OUT", help="The directory or GGUF file to write.")
]
ForceOption = Annotated[
    bool, Option("--force", help="Replace an earlier output of finecut at OUT.")
]
VerifyOption = Annotated[bool, Option("--verify", help="Run `audit verify` on the output.")]
JsonOption = Annotated[
    Path | None, Option("--json", metavar="FILE", help="Write the full result as JSON.")
]

RawOption = Annotated[bool, Option("--raw", help="Do not apply the model's chat template.")]
ThinkingOption = Annotated[
    bool | None,
    Option(
        "--thinking/--no-thinking",
        help="Enable or disable thinking mode. Default: the chat template's own.",
        show_default=False,
    ),
]
MaxTokensOption = Annotated[
    int, Option(metavar="N", help="The maximum length of a completion, in tokens.")
]
