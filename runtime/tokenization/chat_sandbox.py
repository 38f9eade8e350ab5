"""The subprocess that renders chat templates: one JSON request and one response per line.

Jinja's sandbox blocks access to Python's internals, but one call of `center` or `**` can still
take any amount of memory or time, and only the kernel can stop that. This file runs as a script,
and imports nothing of finecut, so that it starts quickly.
"""

import json
import re
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Some templates write today's date into the prompt, which would make results depend on the date.
_FIXED_DATE = datetime(2025, 1, 1)
_TRAINING_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def serve_requests(timeout_seconds: float, max_memory_bytes: int) -> None:
    if sys.platform == "linux":  # macOS does not enforce this limit.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, hard_limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        # This timer counts CPU time, so system load causes no timeout. SIGPROF kills the process.
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        try:
            response = {"text": _render_template(**json.loads(line))}
        except MemoryError:
            response = {"error": f"it needs over {max_memory_bytes // 10**6} MB of memory"}
        except Exception as error:  # A template is a program, and may fail in any way.
            response = {"error": str(error)[:500]}
        print(json.dumps(response), flush=True)


def _render_template(template: str, variables: dict[str, Any], max_length: int) -> str:
    text = _compile_template(template).render(variables)
    if len(text) > max_length:
        _raise_template_error(f"it writes over {max_length:,} characters")
    return text


@lru_cache(maxsize=4)
def _compile_template(template: str) -> Template:
    """Compile the template in the Jinja dialect that transformers defines."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_template_error, strftime_now=_FIXED_DATE.strftime)
    return sandbox.from_string(_TRAINING_TAG.sub(r"\1\2with\3", template))


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


if __name__ == "__main__":
    serve_requests(float(sys.argv[1]), int(sys.argv[2]))
