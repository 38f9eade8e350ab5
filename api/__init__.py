"""Make small, declared edits to a language model's weights, and verify what changed.

This package exports the main function of each command, and imports it on first use. Its own
modules combine `surgery` with `audit`, since neither may import the other. They never import `cli`.
"""

lazy from finecut.audit.diff import diff
lazy from finecut.audit.events import audit_events
lazy from finecut.audit.measure import Text, measure
lazy from finecut.audit.promises import verify_by_running
lazy from finecut.audit.verify import verify
lazy from finecut.edit_evaluation import evaluate_edit
lazy from finecut.formats.errors import FinecutError
lazy from finecut.formats.opening import open_model
lazy from finecut.recipes.fitting import fit_rules
lazy from finecut.recipes.generation import generate_with_rules
lazy from finecut.runtime.generation import Settings, generate
lazy from finecut.runtime.prompts import read_prompts
lazy from finecut.runtime.sampling import Sampling
lazy from finecut.surgery.apply import apply
lazy from finecut.surgery.ban import ban
lazy from finecut.surgery.direction import find_direction
lazy from finecut.surgery.edit import edit, parse_sites
lazy from finecut.surgery.find import find
lazy from finecut.surgery.keyed import edit_keyed
lazy from finecut.surgery.selection import Selectors, select
lazy from finecut.surgery.trigger import Training, train

__version__ = "0.3.0"

__all__ = [
    "FinecutError",
    "Sampling",
    "Selectors",
    "Settings",
    "Text",
    "Training",
    "__version__",
    "apply",
    "audit_events",
    "ban",
    "diff",
    "edit",
    "edit_keyed",
    "evaluate_edit",
    "find",
    "find_direction",
    "fit_rules",
    "generate",
    "generate_with_rules",
    "measure",
    "open_model",
    "parse_sites",
    "read_prompts",
    "select",
    "train",
    "verify",
    "verify_by_running",
]
