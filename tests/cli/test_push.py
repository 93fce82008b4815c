"""`hf-rlhf export --push_to_hub`, against a stand-in for the Hub on the loopback interface."""

import base64
import json
import shlex
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers.cli import main

from .. import commands, launching, tiny

TOKEN = "hf_madeUpForThisTest"
EXPORT = ["export", "--model", "out", "--output_dir", "plain"]


class Hub(ThreadingHTTPServer):
    """The part of the Hub's HTTP API that an upload uses, for the user `me`. Every file travels in the commit."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.role, self.is_full = f"http://127.0.0.1:{self.server_port}", "write", False
        self.files, self.private = {}, {}  # By repository.

    def answer(self, path, body):
        if path == "whoami-v2":
            return 200, {"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": self.role}}}
        if path == "repos/create":
            asked = json.loads(body)
            self.files.setdefault(repo := f"{asked['organization']}/{asked['name']}", {})
            self.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            return 200, {"url": f"{self.url}/{repo}"}
        _, owner, name, action, *_ = [*path.split("/"), "", "", ""]
        if (files := self.files.get(repo := f"{owner}/{name}")) is None:
            return 404, {"error": "Repository not found"}
        if action == "tree":
            return 200, [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": each["path"], **mode} for each in json.loads(body)["files"]]}
        if action == "commit":
            return self.commit(repo, commands.lines(body.decode()))
        return 200, {"id": repo, "private": self.private[repo], "siblings": [{"rfilename": each} for each in files]}

    def commit(self, repo, operations):
        if self.is_full:
            return 403, {"error": f"Storage quota exceeded for {TOKEN}"}
        for kind, file in ((each["key"], each["value"]) for each in operations):
            if kind == "file":
                self.files[repo][file["path"]] = base64.b64decode(file["content"])
            elif kind == "deletedFile":
                del self.files[repo][file["path"]]
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 401, {"error": "Invalid credentials"}
        if self.headers["Authorization"] == f"Bearer {TOKEN}":
            status, answer = self.server.answer(self.path.removeprefix("/api/").partition("?")[0], body)
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(content := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    """The stand-in, which this process and those that it starts take for the Hub."""

    def only_the_stand_in(host, port, *more, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"A request would go to {host}:{port}.")
        return resolve(host, port, *more, **options)

    with Hub() as server:
        resolve, home = socket.getaddrinfo, Path("home").absolute()
        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        settings = {"HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(home / "token")}
        settings |= {f"HF_HUB_DISABLE_{each}": True for each in ("XET", "TELEMETRY", "UPDATE_CHECK")}
        for name, value in (settings | {"ENDPOINT": server.url}).items():  # huggingface_hub has read its variables.
            monkeypatch.setattr(constants, name, value, raising=False)
        settings |= {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": home, "no_proxy": "127.0.0.1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def exported():
    return {file.name: file.read_bytes() for file in Path("plain").iterdir() if not file.name.startswith("_")}


def failed_upload(hub, capsys):
    """The error, after which the Hub has room again."""
    tiny.saved(tiny.language_model(), "out")
    hub.is_full = True
    assert main([*EXPORT, "--push_to_hub", "--hub_private_repo"]) == 1
    hub.is_full = False
    return capsys.readouterr().err


def test_only_the_merged_model_is_uploaded(hub, capsys):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.language_model()))
    tiny.saved(model := get_peft_model(base, tiny.lora(task_type="CAUSAL_LM")), "out")
    for name in ("out/optimizer.pt", "out/training_args.bin", "out/.env", "plain/_notes", "plain/_runs/log"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(TOKEN)
    assert main([*EXPORT, "--push_to_hub"]) == 0
    assert f"{hub.url}/me/plain" in capsys.readouterr().out
    assert (hub.files, hub.private) == ({"me/plain": exported()}, {"me/plain": False})
    assert {Path(name).suffix for name in exported()} == {".safetensors", ".json", ".jinja"}
    assert not any(TOKEN.encode() in content for content in exported().values())
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("plain")(ids).logits, model(ids).logits)


def test_earlier_weights_are_replaced_and_other_files_stay(hub):
    tiny.saved(tiny.language_model(), "out")
    earlier = ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "value_head.bin", "README.md")
    hub.files["team/ours"], hub.private["team/ours"] = dict.fromkeys(earlier, b"old"), True
    assert main([*EXPORT, "--push_to_hub", "--hub_model_id", "team/ours", "--hub_private_repo"]) == 0
    assert hub.files == {"team/ours": exported() | {"README.md": b"old"}}


def test_a_failed_upload_keeps_the_export_and_says_why(hub, capsys):
    error = failed_upload(hub, capsys)
    assert "Storage quota exceeded" in error and TOKEN not in error
    assert (hub.files, hub.private) == ({"me/plain": {}}, {"me/plain": True})
    AutoModelForCausalLM.from_pretrained("plain")


@pytest.mark.launch
@pytest.mark.exhaustive
def test_the_command_in_that_error_finishes_the_upload(hub, capsys):
    _, *arguments = shlex.split(failed_upload(hub, capsys).partition("To upload it, run: ")[2])
    launching.run("-m", "huggingface_hub.cli.hf", *arguments)
    assert hub.files == {"me/plain": exported()}


@pytest.mark.parametrize(
    ("token", "role", "flags", "error"),
    [
        ("", "write", [], "needs a login"),
        ("hf_wrong", "write", [], "Invalid user token"),
        (TOKEN, "read", [], "can only read"),
        (TOKEN, "write", ["--hub_model_id", "a/b/c"], "not a valid name"),
        (TOKEN, "write", ["--hub_model_id", "stranger/model"], "one of: me, team"),
        (TOKEN, "write", ["--hub_model_id", "lora"], "holds an adapter"),
        (TOKEN, "write", ["--hub_model_id", "lora", "--hub_private_repo"], "exists and is public"),
        (TOKEN, "write", ["--hub_model_id", "new", "--push_to_hub", "false"], "need --push_to_hub"),
    ],
)
def test_an_upload_that_must_fail_is_refused_before_the_model_is_read(
    hub, monkeypatch, capsys, token, role, flags, error
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.role, hub.files["me/lora"], hub.private["me/lora"] = role, {"adapter_config.json": b"{}"}, False
    assert main([*EXPORT, "--push_to_hub", *flags]) == 2
    assert error in capsys.readouterr().err
    assert list(hub.files) == ["me/lora"] and not Path("plain").exists()


def test_a_hub_that_cannot_be_reached_is_named(hub, capsys):
    hub.shutdown()
    hub.socket.close()
    assert main([*EXPORT, "--push_to_hub"]) == 2
    assert "cannot use the Hub" in capsys.readouterr().err
