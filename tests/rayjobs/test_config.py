import pickle
import subprocess
import sys

import pytest

from rayjobs.config.document import Document, to_yaml
from rayjobs.config.loading import dump_config, load_config, with_values
from rayjobs.errors import UserError
from tests.support import TOY

MINIMAL = "task: lm\nsources:\n  a: {train: a.txt}\ntrain: {steps: 5}\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text, *overrides):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.yaml", overrides)

    return loaded


def test_yaml_means_what_was_typed(load, tmp_path):
    config = load(f"""
task: {{type: "{TOY}:Toy", lang: no}}
sources:
  1e5: &base {{train: 1e5, limit: 7, skip_malformed: yes}}
  other: {{<<: *base, limit: 9}}
optimizer: {{lr: 1e-3}}
train: {{steps: 1e4}}
search: {{space: {{optimizer.lr: {{loguniform: [1e-5, 1e-2]}}}}}}
""")
    assert (config.optimizer.lr, config.train.steps, config.task.lang) == (0.001, 10_000, "no")
    assert type(config.train.steps) is int
    assert config.search.space["optimizer.lr"].values == [1e-5, 1e-2]
    assert [(name, each.train, each.limit, each.skip_malformed) for name, each in config.sources.items()] == [
        ("1e5", f"{tmp_path}/1e5", 7, True),
        ("other", f"{tmp_path}/1e5", 9, True),
    ]
    changed = load_config(
        config, ["optimizer.lr=2e-3", "train.steps=2e4", "task.lang=1e5", "optimizer.betas=[0.9, 98e-2]"]
    )
    assert (changed.optimizer.lr, changed.train.steps, changed.task.lang, changed.optimizer.betas) == (
        0.002,
        20_000,
        "1e5",
        (0.9, 0.98),
    )
    assert load(dump_config(changed, str(tmp_path))).model_dump() == changed.model_dump()
    assert pickle.loads(pickle.dumps(changed)).model_dump() == changed.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "optimiser: {lr: 1}", r"c\.yaml:5: unknown key 'optimiser'\. Did you mean 'optimizer'\?"),
        (MINIMAL + "seed: 1\nseed: 2", r"c\.yaml:6: 'seed' is repeated; it is also at .*c\.yaml:5"),
        (MINIMAL.replace("task: lm", "task:\n  type: lm\n  vocab: {min_cnt: 2}"), r":3: .*Did you mean 'min_count'"),
        (MINIMAL.replace("a.txt", "a.txt, ration: 2"), r":3: .*Did you mean 'ratio'"),
        (
            MINIMAL + "curriculum:\n  length: {shape: triangle, amplitud: 3, period: 2}",
            r":6: .*Did you mean 'amplitude'",
        ),
        (MINIMAL + "curriculum: {length: {shape: sine}}", r":5: curriculum.length: .*triangle, linear or stages"),
        (MINIMAL + "search:\n  space:\n    optimizer.rl: {uniform: [0, 1]}", r":7: unknown key 'optimizer.rl'"),
        (
            MINIMAL + "search:\n  space:\n    task.width: {uniform: [8, 16]}",
            r":7: task.width: should be a valid integer",
        ),
        (MINIMAL + "search: {space: {optimizer.lr: {loguniform: [0, 1]}}}", "above 0"),
        (MINIMAL.replace("lm", "lmm"), r":1: .*Did you mean 'lm'"),
        (MINIMAL.replace("steps: 5", "steps: 2.5"), r":4: train.steps: should be a valid integer"),
        (MINIMAL.replace("steps: 5", "log_every: 5"), "either steps or epochs"),
        (MINIMAL.replace("a.txt", "a.txt, ratio: -1"), r":3: sources.a.ratio: should be greater than or equal to 0"),
        (MINIMAL.replace("a.txt", "a.txt, ratio: 0"), "every ratio is 0"),
        (MINIMAL + "resources: {workers: 2}", r":5: .*Set batch.lanes=2"),
        (MINIMAL + "batch:\n\tsize: 3", r":6: not valid YAML.*spaces"),
        (MINIMAL + "a: &a [*a]", "limited to"),
        (
            MINIMAL + "x-0: &a0 [1, 1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "limited to",
        ),
        (MINIMAL.encode() + b"# \xff\n", r":5: .*UTF-8"),
        ("", "a config is a mapping"),
        (MINIMAL + "root: !include other.yaml", ":5: the tag !include"),
        (MINIMAL + 'root: "C:\\Users"', ":5: .*single quotes"),
        (MINIMAL + 'root: "\\ud83d"', ":5: .*half of a character"),
        (MINIMAL + 'root: "\\UFFFFFFFF"', "out of range"),
        ("extends: c.yaml", ":1: .*extends itself"),
        ("extends: [a.yaml, b.yaml]", ":1: .*one file"),
        ("extends: absent.yaml", ":1: there is no file"),
    ],
)
def test_mistakes_get_their_line_and_remedy(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_what_is_written_is_read_back():
    values = {"a": [float("inf"), -float("inf"), ".inf", "nUll", "NULL", "1e5", "1_", 1e-7, True, None, "🙂"]}
    assert Document.read("c.yaml", to_yaml(values).encode()).values == values


def test_a_bad_override_is_named(load):
    with pytest.raises(UserError, match=r"override train\.step: unknown key 'train\.step'\. Did you mean 'steps'"):
        load(MINIMAL, "train.step=3")


def test_byte_order_mark_and_crlf(load):
    assert load(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode()).model_dump() == load(MINIMAL).model_dump()


def test_config_errors_come_before_torch_and_ray(tmp_path):
    (tmp_path / "c.yaml").write_text(MINIMAL.replace("lm", "{type: lm, widht: 3}"))
    for arguments, code in (
        (["train", "c.yaml"], 2),
        (["tune", "c.yaml"], 2),
        (["check", "c.yaml"], 2),
        (["--help"], 0),
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "rayjobs", *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == code
        assert not imported & {"torch", "ray"}
        assert not code or "c.yaml:1: unknown key 'task.widht'. Did you mean 'width'?" in done.stderr


def test_paths_follow_one_rule(tmp_path, monkeypatch):
    (tmp_path / "project/deep").mkdir(parents=True)
    (tmp_path / "project/base.yaml").write_text(MINIMAL + "root: corpora\n")
    (tmp_path / "project/deep/c.yaml").write_text("extends: ../base.yaml\ncache: here\ntrain: {keep: 5}\n")
    monkeypatch.chdir(tmp_path)
    config = load_config("project/deep/c.yaml", ["sources.a.valid=typed.txt"])
    assert (config.main.train, config.main.valid) == (f"{tmp_path}/project/corpora/a.txt", f"{tmp_path}/typed.txt")
    assert (config.cache, config.train.steps, config.train.keep) == (f"{tmp_path}/project/deep/here", 5, 5)
    assert load_config("project/base.yaml", ["root=other"]).main.train == f"{tmp_path}/other/a.txt"
    assert load_config("project/base.yaml", ["root=s3://bucket/x"]).main.train == "s3://bucket/x/a.txt"
    assert str(tmp_path) not in dump_config(config, f"{tmp_path}/runs/one")


def test_extending_a_short_form_keeps_its_type(load, tmp_path):
    (tmp_path / "base.yaml").write_text(MINIMAL + "optimizer: sgd")
    config = load("extends: base.yaml\ntask: {width: 8}\noptimizer: {lr: !!float 1e-2}")
    assert (config.task.type, config.task.width, config.optimizer.type, config.optimizer.lr) == ("lm", 8, "sgd", 0.01)


def test_chains_of_files_and_dotted_keys_are_limited(load, tmp_path):
    for number in range(33):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number - 1}.yaml" if number else MINIMAL)
    assert load("extends: 31.yaml").train.steps == 5
    with pytest.raises(UserError, match="limited to 32 files"):
        load("extends: 32.yaml")
    with pytest.raises(UserError, match="limited to 32 levels"):
        load(MINIMAL, "task" + ".a" * 5000 + "=1")


def test_one_length_replaces_the_other(load):
    assert (load(MINIMAL, "train.epochs=2").train.steps, load(MINIMAL, "train.epochs=2").train.epochs) == (None, 2)


def test_each_optimiser_follows_the_shared_settings(load):
    config = with_values(load(MINIMAL + "optimizer: {lr: 1, clip: 2, each: {critic: {clip: 3}}}"), {"optimizer.lr": 5})
    assert (config.optimizer.each["critic"].lr, config.optimizer.each["critic"].clip) == (5, 3)
