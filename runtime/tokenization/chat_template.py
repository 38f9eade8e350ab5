"""Render a model's chat template. It is untrusted code, so it runs in a sandbox."""

import atexit
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Lock

from finecut.formats.errors import FinecutError
from finecut.runtime.prompts.prompt import Message

CPU_TIMEOUT_SECONDS = 3
"""For one prompt. The longest real template takes a tenth of this to compile."""
MAX_MEMORY_BYTES = 500_000_000
MAX_ADDED_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class ChatStyle:
    """How the chat template is applied to prompts."""

    raw: bool = False
    """Do not apply the chat template."""
    thinking: bool | None = None
    """The template's `enable_thinking` variable, if it has one. None keeps its default."""


DEFAULT_STYLE = ChatStyle()


def render_chat(
    template: str,
    messages: Sequence[Message],
    thinking: bool | None,
    special_tokens: Mapping[str, str],
) -> str:
    """Render `messages` and the generation prompt. `special_tokens` has keys such as `bos_token`.

    Raises:
        FinecutError: If the template fails. The message is only the cause, for the caller to wrap.
    """
    variables = {
        "messages": [vars(message) for message in messages],
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        **({} if thinking is None else {"enable_thinking": thinking}),
        **special_tokens,
    }
    max_length = MAX_ADDED_CHARACTERS + 2 * sum(len(message.content) for message in messages)
    response = _sandbox.send_request(
        {"template": template, "variables": variables, "max_length": max_length}
    )
    if "error" in response:
        raise FinecutError(response["error"])
    return response["text"]


class _SandboxProcess:
    """The `chat_sandbox` subprocess, which starts on the first request and is then reused."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._process: Popen[bytes] | None = None
        self._lock = Lock()

    def send_request(self, request: Mapping[str, object]) -> dict[str, str]:
        with self._lock:
            self._process = process = self._process or _start_process()
            assert process.stdin and process.stdout
            line = b""
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(request).encode() + b"\n")
                    process.stdin.flush()
                    line = process.stdout.readline()
            finally:
                # Also after an interrupt, or the next request would get this one's response.
                if not line.endswith(b"\n"):
                    line = b""
                    self.stop()
        if line:
            return dict(json.loads(line))
        if process.returncode == -signal.SIGPROF:
            return {"error": f"it timed out after {CPU_TIMEOUT_SECONDS} seconds of CPU time"}
        return {"error": f"the sandbox process exited with code {process.returncode}"}

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(BrokenPipeError), process:
                pass


def _start_process() -> Popen[bytes]:
    script = Path(__file__).with_name("chat_sandbox.py")
    return Popen(
        [sys.executable, "-P", script, str(CPU_TIMEOUT_SECONDS), str(MAX_MEMORY_BYTES)],
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        start_new_session=True,  # Only the parent gets Ctrl-C. The child exits when stdin closes.
    )


_sandbox = _SandboxProcess()
atexit.register(_sandbox.stop)
os.register_at_fork(after_in_child=_sandbox.reset)
