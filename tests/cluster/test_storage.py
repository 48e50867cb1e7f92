"""A fixed cluster whose nodes share no folder: with a real S3-compatible server, and with a node that joins late."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from pyarrow import fs

import rayjobs
from cluster.local import free_ports, ray_process
from rayjobs import checkpoints, runs, storage
from rayjobs.report.page import write_report
from rayjobs.status import status_of
from tests.cluster.fixed import fixed_cluster, until
from tests.support import (
    assert_same_experiment,
    assert_same_weights,
    command,
    environment,
    history,
    toy_config,
    train,
    write_config,
)

CAN_MOUNT = (
    shutil.which("unshare") and not subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode
)
pytestmark = [pytest.mark.ray, pytest.mark.skipif(not CAN_MOUNT, reason="needs mount namespaces, and so root")]

S3_PORT, *SERVER_PORTS = free_ports(8)
BUCKET = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="module")
def apart():
    """A fixed cluster of a head and two 2-CPU nodes. Each node sees an empty folder of its own in place of `folder`,
    which holds Ray's files and the tests'."""
    with fixed_cluster(BUCKET) as (folder, reach, add):
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]
        node = partial(add, cpus=2, prefix=hidden)
        with node("first"), node("second"):
            yield folder, reach, node


@contextmanager
def s3_server(folder):
    names = (
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port.grpc",
    )
    line = [
        "weed",
        "server",
        "-s3",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        f"-s3.port={S3_PORT}",
    ]
    line += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.electionTimeout=1s"]
    line += [f"-{name}={port}" for name, port in zip(names, SERVER_PORTS, strict=True)]
    with ray_process(line, dict(os.environ) | BUCKET, folder / "log"):
        yield


def config_in(folder, root):
    return write_config(
        folder / "train.yaml",
        {
            "root": root,
            "task": {"type": "lm", "width": 32, "layers": 1, "vocab": {"size": 500}},
            "sources": {"a": {"train": "reference.train.txt", "valid": "reference.valid.txt"}},
            "batch": {"size": 256, "unit": "tokens", "lanes": 2},
            "data": {"memory_mb": 0.15, "block_kb": 8},
            "optimizer": {"type": "sgd", "lr": 0.1},
            "train": {"steps": 600, "eval_every": 300, "save_every": 30, "keep": 100, "trace": True},
            "resources": {"workers": 2, "cpus": 2},
        },
    )


def test_what_cannot_work_fails_before_step_one(apart, starter):
    folder, reach, _ = apart
    config = config_in(folder, str(starter("lm") / "corpora"))
    for setting, wanted in (("resources.gpus=1", "2 CPU + 1 GPU"), ("resources.cpus=3", "3 CPU")):
        done = command("train", config, setting, "--out", folder / "run", env=reach)
        assert done.returncode == 2
        assert f"of {wanted} each, and only 0 fit" in done.stderr
        assert "2 node(s) with 2 CPU" in done.stderr

    done = command("train", config, "--out", folder / "run", env=reach)
    assert done.returncode == 2, done.stderr
    assert f") cannot see {folder}/run. Set --out to a folder that all nodes share" in done.stderr
    assert not (folder / "run/metrics.jsonl").exists()

    read_only = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', str(folder / "run")]
    done = command("train", config, "--out", folder / "run/inside", env=reach, prefix=read_only)
    assert (done.returncode, f"cannot write to {folder}/run/inside: Read-only" in done.stderr) == (2, True)


@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS (`weed`)")
def test_a_run_in_a_bucket_outlives_its_driver_and_an_outage(apart, starter, tmp_path, monkeypatch):
    folder, reach, _ = apart
    for name, value in BUCKET.items():
        monkeypatch.setenv(name, value)
    config, out = config_in(folder, "s3://bucket/corpora"), "s3://bucket/runs/one"
    (tmp_path / "server").mkdir()

    def driver():
        line = [sys.executable, "-m", "rayjobs", "train", config, "--out", out]
        return stack.enter_context(subprocess.Popen(line, env=environment(reach), stderr=subprocess.PIPE, text=True))

    def saved(process, step):
        assert process.poll() is None, process.stderr.read()
        return max(steps := checkpoints.published(out) or [0]) >= step and steps

    with ExitStack() as stack:
        with s3_server(tmp_path / "server"):
            admin = fs.S3FileSystem(endpoint_override=BUCKET["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
            until(lambda: admin.create_dir("bucket") or True)
            for file in (starter("lm") / "corpora").iterdir():
                storage.write(f"s3://bucket/corpora/{file.name}", file.read_bytes())
            first = driver()
            stack.callback(first.kill)
            until(lambda: saved(first, 30))
            first.send_signal(signal.SIGSTOP)  # it is live, and holds still for the morning after
            assert status_of(out)["status"] == "running"
            assert rayjobs.load(out, checkpoint=30).evaluate()["tokens"] > 4000
            rayjobs.load(out, checkpoint="last").export(tmp_path / "export")
            assert "<html" in storage.read(write_report(out)).decode()
            first.kill()

            before = max(checkpoints.published(out))
            second = driver()
            stack.callback(second.kill)
            published = until(lambda: saved(second, before + 60))
            assert max(published) < 600
        time.sleep(3)
        with s3_server(tmp_path / "server"):
            said = second.communicate(timeout=400)[1]
            assert second.returncode == 0, said
            assert [rayjobs.load(out, checkpoint=step).step for step in published] == published
            assert len(set(runs.read_summary(out)["nodes"])) == 2
            assert rayjobs.load(out).evaluate()["perplexity"] == pytest.approx(runs.read_summary(out)["best"]["value"])
            for name, entry in storage.listing(out, recursive=True).items():
                if entry.is_file:
                    storage.write(f"{tmp_path}/copy/{name}", content := storage.read(f"{out}/{name}"))
                    assert BUCKET["AWS_SECRET_ACCESS_KEY"].encode() not in content

    train(config, tmp_path / "here", {"root": str(starter("lm") / "corpora"), "resources.cpus": 1})
    assert (tmp_path / "copy/trace.jsonl").read_text() == (tmp_path / "here/trace.jsonl").read_text()
    assert history(tmp_path / "copy") == [pytest.approx(line, rel=1e-4) for line in history(tmp_path / "here")]
    assert_same_weights(tmp_path / "copy", tmp_path / "here", tolerance=1e-5)


def test_a_run_starts_small_and_grows_when_a_node_joins(apart, tmp_path):
    _, reach, node = apart
    config = toy_config(
        tmp_path, batch={"lanes": 3}, optimizer={"lr": 0.01}, train={"steps": 10**6, "eval_every": 10**6}
    )
    config["task"] |= {"dropout": 0.2, "sleep": 0.05}
    file, out = write_config(tmp_path / "train.yaml", config), tmp_path / "run"
    line = [sys.executable, "-m", "rayjobs", "train", file, "resources.workers=[1,9]", "resources.cpus=2", "--out", out]
    with (
        subprocess.Popen(line, env=environment(reach), stderr=subprocess.PIPE, text=True) as driver,
        ExitStack() as stack,
    ):
        stack.callback(driver.kill)
        until(lambda: len(runs.read_summary(str(out)).get("nodes", ())) == 2 and history(out))
        stack.enter_context(node("third"))
        until(lambda: runs.read_summary(str(out)).get("workers") == 3)
        driver.terminate()
        said = driver.communicate()[1]
    assert (driver.returncode, "there is room for 3 workers" in said, "restarted on 3 worker(s) from step" in said) == (
        143,
        True,
        True,
    )
    assert "from step 0" not in said
    steps = runs.read_summary(str(out))["step"]
    train(config, tmp_path / "here", {"task.sleep": 0, "train.steps": steps, "sources.a.valid": None})
    assert_same_experiment(out, tmp_path / "here")
