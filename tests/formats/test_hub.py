"""huggingface_hub's real client and cache, against a local server with one repository."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from finecut.audit.diff.comparison import diff
from finecut.audit.verify.verification import verify
from tests.support import stacked, tiny

COMMIT = "c0ffee" + "0" * 34
OPEN_MODEL_SCRIPT = """
import sys
from finecut.formats.opening import open_model
model = open_model(sys.argv[1], weights=sys.argv[2] == "weights")
print(model.revision, len(model.tensors), sorted(model.files))
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        root = self.server.repository
        paths = (path for path in root.rglob("*") if path.is_file())
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
        if "/resolve/" in self.path:
            body = files[self.path.split("/", 5)[5]]
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": compute_etag(data)}
                for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/name", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", compute_etag(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        """Keep the test output free of request logs."""


def compute_etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


@pytest.fixture
def run_python(repository, tmp_path):
    """Run a script in a new process, since huggingface_hub reads HF_* variables on import."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repository = repository
        Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        }
        environment["HF_HOME"] = str(tmp_path / "home")
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"

        def run_script(script, *arguments, offline=False):
            return subprocess.run(
                [sys.executable, "-c", script, *map(str, arguments)],
                env=environment | {"HF_HUB_OFFLINE": str(int(offline)), "TQDM_POSITION": "-1"},
                capture_output=True,
                text=True,
            )

        yield run_script
        server.shutdown()


@pytest.mark.parametrize("scope", ["weights", "tokenizer"])
def test_cached_model_opens_offline_and_without_progress_bars(repository, run_python, scope):
    tiny.write_directory(repository, shards=2)
    (repository / "pytorch_model.bin").write_bytes(b"never fetched")
    first = run_python(OPEN_MODEL_SCRIPT, "org/name", scope)
    assert first.stdout.startswith(COMMIT) and "Fetching" in first.stderr
    for offline in (True, False):
        cached = run_python(OPEN_MODEL_SCRIPT, "org/name", scope, offline=offline)
        assert (cached.stdout, cached.stderr) == (first.stdout, "")


def test_very_large_etag_timeout_is_accepted(repository, run_python):
    tiny.write_directory(repository)
    script = f"import os; os.environ['HF_HUB_ETAG_TIMEOUT'] = '2000000000'{OPEN_MODEL_SCRIPT}"
    assert run_python(script, "org/name", "weights").stdout.startswith(COMMIT)


def test_cached_gguf_opens_offline(repository, run_python):
    repository.mkdir()
    for name in ("a.gguf", "b.gguf"):
        tiny.write_gguf(repository / name)
    first = run_python(OPEN_MODEL_SCRIPT, "org/name/a.gguf", "weights")
    assert first.stdout.startswith(COMMIT)
    assert (
        run_python(OPEN_MODEL_SCRIPT, "org/name/a.gguf", "weights", offline=True).stdout
        == first.stdout
    )


def test_offline_error_names_missing_files(repository, run_python):
    tiny.write_directory(repository)
    assert (
        "cache lacks it"
        in run_python(OPEN_MODEL_SCRIPT, "org/name", "weights", offline=True).stderr
    )
    run_python(OPEN_MODEL_SCRIPT, "org/name", "tokenizer")
    result = run_python(OPEN_MODEL_SCRIPT, "org/name", "weights", offline=True)
    assert "cache lacks model.safetensors" in result.stderr


def test_file_referenced_by_config_is_downloaded(repository, run_python):
    tiny.write_directory(repository)
    (repository / "nested").mkdir()
    (repository / "nested/config.4.json").write_text("{}")
    tiny.edit_json(repository / "config.json", configuration_files=["nested/config.4.json"])
    assert "nested/config.4.json" in run_python(OPEN_MODEL_SCRIPT, "org/name", "tokenizer").stdout


def test_snapshot_and_local_dir_download_pass_the_audits(
    model_directory, repository, run_python, tmp_path
):
    stacked.write_edited_model(model_directory, repository)
    script = (
        "import sys, huggingface_hub as hub; print(hub.snapshot_download('org/name'));"
        "hub.snapshot_download('org/name', local_dir=sys.argv[1])"
    )
    snapshot = run_python(script, local_dir := tmp_path / "local").stdout.strip()
    assert (local_dir / ".cache/huggingface").is_dir()
    for download in (snapshot, local_dir):
        assert verify(model_directory, download).passed
        assert diff(repository, download).verdict == "identical"
