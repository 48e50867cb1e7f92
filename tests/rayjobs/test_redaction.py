"""Secrets reach no log, config, report or message, and text from data reaches no terminal as a control code."""

import os

import pytest

import rayjobs
from rayjobs import storage
from rayjobs.display import Display
from rayjobs.redaction import printable
from rayjobs.status import as_text, status_of
from tests.support import toy_config, train

SECRET = "harmless-marker-1234"
URIS = [
    f"mock://user:{SECRET}@bucket/folder",
    f"mock://user:{SECRET}/{SECRET}@bucket/folder",
    f"mock://user:a@{SECRET}@bucket/folder",
    f"mock://{SECRET}@bucket/folder",
    f"mock://bucket/folder?key=id&signature=a/{SECRET}",
    f"mock://{SECRET}@bucket?signature={SECRET}",
]


def everything_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return "".join(f"{file}\n{file.read_bytes().decode(errors='replace')}" for file in files)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot open s3://id:a/b@bucket/x: no", "cannot open s3://REDACTED@bucket/x: no"),
        ("[gs://b/x?sig=a%2F.b, 'gs://b/y?k=v'].", "[gs://b/x?REDACTED, 'gs://b/y?REDACTED']."),
        ("a\x1b[2J\r\x9b\u202e\udc80", "a\\x1b[2J\\r\\x9b\\u202e\\udc80"),
    ],
)
def test_what_is_hidden(text, shown):
    assert printable(text) == shown


@pytest.mark.parametrize(
    "text", ["s3://b/part-??/day=1/*.txt", "hdfs://host:8020/a@b", "me@example.com?a=b", "naïve\tمی\u200cشود\n"]
)
def test_what_is_left_alone(text):
    assert printable(text) == text


@pytest.mark.parametrize("uri", URIS)
@pytest.mark.parametrize(
    "key", ["out", "fork", "best_of", "root", "cache", "init_from", "sources.a.train", "task.type"]
)
def test_a_uri_with_credentials_is_refused_without_them(tmp_path, capsys, key, uri):
    config, options = toy_config(tmp_path), {"out": tmp_path / "run", "in_process": True}
    config["sources"]["a"]["train"] = "a.txt"
    overrides = {"root": str(tmp_path)}
    (options if key in ("out", "fork", "best_of") else overrides)[key] = uri + ".py:Toy" * (key == "task.type")
    with pytest.raises(rayjobs.UserError, match="REDACTED") as raised:
        rayjobs.train(config, overrides, **options)
    assert SECRET not in f"{raised.value}{capsys.readouterr()}{everything_in(tmp_path)}"


@pytest.mark.parametrize("value", [URIS[0], URIS[4], SECRET])
def test_a_secret_in_a_tasks_setting_is_not_stored_and_is_asked_for_again(tmp_path, monkeypatch, value):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET if value == SECRET else "")
    config, secret = toy_config(tmp_path), {"task.lang": value}
    train(config, tmp_path / "run", secret)
    assert train(config, tmp_path / "run", secret | {"train.steps": 12})["step"] == 12
    with pytest.raises(rayjobs.UserError, match=r"task\.lang held a secret.*task\.lang=VALUE"):
        rayjobs.load(tmp_path / "run")
    rayjobs.load(tmp_path / "run", secret).export(tmp_path / "export")
    assert SECRET not in everything_in(tmp_path)


def test_a_tasks_error_is_kept_without_secrets_or_control_codes(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    config = toy_config(tmp_path)

    def loss(*_):
        raise ValueError(f"\x1b]0;title\x07 {os.environ['AWS_SECRET_ACCESS_KEY']} at mock://a:other-marker@b")

    monkeypatch.setattr(rayjobs.workloads.task_class(config["task"]["type"]), "loss", loss)
    with pytest.raises((ValueError, rayjobs.RunFailed)):
        train(config, tmp_path / "run")
    assert "-marker" not in everything_in(tmp_path / "run")
    for text in (as_text(status_of(str(tmp_path / "run"))), (tmp_path / "run/logs/rayjobs.log").read_text()):
        assert "\\x1b]0;title\\x07 REDACTED at mock://REDACTED@b" in text


def test_names_from_a_config_stay_text_on_the_terminal(tmp_path, capsys):
    train(toy_config(tmp_path, {"a\x1b[2J[bold]": 9}), tmp_path / "run")
    said = capsys.readouterr().err
    assert ("source a\\x1b[2J[bold]: 9 records" in said, "\x1b" in said) == (True, False)


def test_a_bucket_gets_the_log():
    filesystem, inside = storage.locate("mock://logged/run/logs")
    filesystem.create_dir(inside)
    with Display() as display:
        display.log_to("mock://logged/run")
        display.say("shown")
        display.record(f"kept {URIS[0]}")
    (name,) = storage.listing("mock://logged/run/logs")
    lines = storage.read(f"mock://logged/run/logs/{name}").decode().splitlines()
    assert [line.split(" ", 2)[2] for line in lines] == ["shown", "kept mock://REDACTED@bucket/folder"]
