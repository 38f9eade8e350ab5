"""Time every command on two inputs, one ten times the other. The models are cached in DIR."""

import argparse
from pathlib import Path

from benchmarks.speed import large_model, scaling

TABLES = {
    "weights": scaling.benchmark_weight_commands,
    "prompts": scaling.benchmark_prompt_commands,
    "9b": large_model.main,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument(
    "work_directory", metavar="DIR", type=Path, help="a scratch directory with 25 GB free"
)
parser.add_argument("--9b", action="store_true", help="add a 9B model, which takes 45 GB more")
parser.add_argument("--only", choices=TABLES, help="print only this table")
options = vars(parser.parse_args())

for name in [options["only"]] if options["only"] else TABLES:
    if name != "9b" or options["9b"] or options["only"]:
        TABLES[name](options["work_directory"])
