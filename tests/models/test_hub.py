"""Models on the hub, served by a stand-in on this machine's loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from support.tiny import edit_weights, logits_of, save_model, tensors_of, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.models import hub
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.files import ModelFiles
from rankfold.planning.plan import Plan

NAME, OLD, NEW = "acme/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        state, path = self.server.state, self.path.partition("?")[0]
        kind, revision, *file = path.partition(NAME)[2].strip("/").split("/") + [""] * path.endswith(NAME)
        commit = state.branches.get(revision or "main", revision)
        if commit not in state.folders:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = {path.name: path.read_bytes() for path in state.folders[commit].iterdir()}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "tree":
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
            return self.reply(200, json.dumps(entries).encode())
        if kind != "resolve":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if file[0] not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(200, files[file[0]], X_Repo_Commit=commit, ETag=f'"{digests[file[0]]}"')

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def served(llama, tmp_path, monkeypatch):
    newer = save_model(tmp_path / "newer", seed=1)
    edit_weights(newer, lambda tensors: tensors.update({"mtp.weight": torch.ones(50)}))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.state = SimpleNamespace(branches={"main": NEW, "v1": OLD}, folders={OLD: llama, NEW: newer})
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hub, "_PAUSES", (0, 0, 0))
    yield server.state
    server.shutdown()
    server.server_close()


def test_a_revision_chooses_the_weights_and_the_report_has_its_commit(served, job, llama):
    (report,) = rankfold.run(job(model=NAME, revision="v1", method="svd"))
    assert report.commit == OLD
    assert torch.equal(tensors_of(report.output)["lm_head.weight"], tensors_of(llama)["lm_head.weight"])
    assert torch.equal(logits_of(rankfold.load(NAME, revision="v1")), logits_of(rankfold.load(llama)))
    assert ModelFiles(NAME).commit == NEW


def test_later_downloads_keep_to_the_commit_when_the_branch_moves(served, job, llama):
    first = Plan(rankfold.Job(**job(model=NAME, revision="v1")), fetch=False)
    assert not first.checkpoint.files
    served.branches["v1"] = NEW
    (weights,) = first.checkpoint.source.weight_files()
    assert weights.read_bytes() == (llama / "model.safetensors").read_bytes()
    assert Plan(first.job, commit=first.checkpoint.source.commit).checkpoint.files == [weights]


def test_plan_counts_every_tensor_without_fetching_the_weights(served, job, tmp_path):
    forecast = rankfold.plan(job(model=NAME))
    assert forecast.model_bytes == sum(tensor.nbytes for tensor in tensors_of(served.folders[NEW]).values())
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_an_unknown_revision_is_named(served, job):
    with pytest.raises(rankfold.InputError, match="revision: acme/tiny has no branch, tag or commit `v9`"):
        rankfold.plan(job(model=NAME, revision="v9"))


def test_a_folder_has_no_revision(job):
    with pytest.raises(rankfold.InputError, match=r"revision: .* is a folder; remove it"):
        rankfold.run(job(revision="main"))


@pytest.mark.parametrize(
    "error", [RuntimeError("peer closed connection"), ConnectionResetError(104, "reset")]
)
def test_a_dropped_download_is_retried_with_a_bound(served, monkeypatch, tmp_path, error):
    download, drops = huggingface_hub.snapshot_download, [error] * 3

    def unreliable(name, allow_patterns, **options):
        if "model.safetensors" in allow_patterns and drops:
            raise drops.pop()
        return download(name, allow_patterns=allow_patterns, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreliable)
    assert Checkpoint(NAME).files
    shutil.rmtree(tmp_path / "cache")
    drops += [error] * 5
    with pytest.raises(rankfold.RankfoldError, match=r"failed 4 times: .*(peer closed|reset)"):
        Checkpoint(NAME)
    assert len(drops) == 1


@pytest.mark.parametrize("model", ["https://me:hunter2@hub.invalid/acme/tiny", "me:hunter2@hub.invalid/tiny"])
def test_a_password_in_a_url_is_not_echoed(job, tmp_path, model):
    path = write_job(tmp_path / "job.yaml", job(model=model))
    for command in (["run", path], ["plan", path], ["export", model, str(tmp_path / "new")]):
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 2
        assert "URL" in result.stderr
        assert "hunter2" not in result.output
