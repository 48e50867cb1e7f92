import os
import shutil
import threading
from collections import defaultdict

import pytest

import rayjobs
from rayjobs import runs
from rayjobs.callbacks import Callbacks
from rayjobs.errors import RunFailed, Stopped, UserError
from rayjobs.tracking import follower
from tests.following import followed_sweep
from tests.support import exit_code, population_sweep, read_lines, scripted_sweep, start_training, toy_config, train

HOOKS = """
from pathlib import Path
import rayjobs

Path(__file__).with_name("imported").touch()


class Steps(rayjobs.Callback):
    file = Path(__file__).with_name("steps")

    def start(self, run):
        self.file.touch()
        return max(map(int, self.file.read_text().split()), default=-1)

    def log(self, run, line):
        with self.file.open("a") as file:
            print(line["step"], file=file)
"""


class Notes(rayjobs.Callback):
    def __init__(self):
        self.runs, self.lines, self.ends = {}, defaultdict(list), []

    def start(self, run):
        self.runs[run.id] = run
        return max(self.steps(run.id), default=-1)

    def steps(self, id):
        return [line["step"] for line in self.lines[id]]

    def log(self, run, line):
        self.lines[run.id].append(line)

    def end(self, run, summary):
        self.ends.append((run.name, summary["status"]))

    end_sweep = end


class Behind(Notes):
    background = True


def follow(config, out, *callbacks, overrides=(), **options):
    return rayjobs.train(config, overrides, out=out, in_process=True, callbacks=callbacks, **options)


@pytest.mark.parametrize("kind", [Notes, Behind])
def test_a_run_is_one_run_across_stops_and_a_fork_is_another(tmp_path, kind):
    config, notes = toy_config(tmp_path), kind()
    config["task"] |= {"signal_at": {"4": "SIGTERM"}, "markers": str(tmp_path)}
    with pytest.raises(Stopped):
        follow(config, tmp_path / "run", notes)
    follow(config, tmp_path / "run", notes)
    follow(config, tmp_path / "fork", notes, overrides={"optimizer.lr": 0.1, "train.steps": 12}, fork=tmp_path / "run")
    assert notes.ends == [("run", "stopped"), ("run", "finished"), ("fork", "finished")]
    assert list(notes.lines.values()) == [read_lines(tmp_path / name / "metrics.jsonl") for name in ("run", "fork")]
    assert next(iter(notes.runs.values())).settings["optimizer.lr"] == 0.5


def test_a_callback_that_keeps_nothing_hears_only_new_steps(tmp_path):
    class Forgetful(Notes):
        start = rayjobs.Callback.start

    config, notes = toy_config(tmp_path), Forgetful()
    train(config, tmp_path / "run")
    follow(config, tmp_path / "run", notes, overrides={"train.steps": 12})
    assert [notes.steps(id) for id in notes.lines] == [[11, 12]]


def test_starting_again_with_other_settings_is_another_run(tmp_path):
    config, notes = toy_config(tmp_path), Notes()
    with pytest.raises(ZeroDivisionError):
        follow(config, tmp_path / "run", notes, overrides={"task.fail_at": 5})
    follow(config, tmp_path / "run", notes)
    assert notes.ends == [("run", "failed"), ("run", "finished")]
    assert list(notes.lines.values())[1] == read_lines(tmp_path / "run/metrics.jsonl")


def test_a_named_callback_has_each_step_once_across_kills_and_opening_never_loads_it(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    config = toy_config(tmp_path, train={"save_every": 4}, tracking={"callbacks": [f"{tmp_path}/hooks.py:Steps"]})
    config["task"] |= {"signal_at": {"3": "SIGKILL", "7": "SIGKILL"}, "markers": str(tmp_path), "sleep": 0.1}
    assert [exit_code(start_training(config, tmp_path / "run")) for _ in range(3)] == [-9, -9, 0]
    assert (tmp_path / "steps").read_text().split() == list(map(str, range(1, 11)))
    assert "../hooks.py:Steps" in (tmp_path / "run/config.yaml").read_text()

    (tmp_path / "imported").unlink()
    shutil.copytree(tmp_path / "run", tmp_path / "theirs")
    model = rayjobs.load(tmp_path / "theirs", {"task.type": config["task"]["type"]})
    model.evaluate()
    model.export(tmp_path / "export")
    plain = config | {"tracking": {}}
    follow(plain, tmp_path / "fork", fork=tmp_path / "theirs")
    follow(plain, tmp_path / "theirs", overrides={"train.steps": 11})
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("method", ["start", "log", "end"])
def test_one_that_raises_costs_nothing_and_shows_no_secret(tmp_path, monkeypatch, capsys, method):
    def fail(*_):
        raise OSError(f"https://ann:{'hunter' + '2'}@tracker refused {'abc1' * 5}")

    monkeypatch.setenv("TRACKER_TOKEN", "abc1" * 5)
    broken, notes = type("Broken", (Notes,), {method: fail})(), Notes()
    assert follow(toy_config(tmp_path), tmp_path / "run", broken, notes)["status"] == "finished"
    assert list(notes.lines.values()) == [read_lines(tmp_path / "run/metrics.jsonl")]
    for text in (capsys.readouterr().err, (tmp_path / "run/logs/rayjobs.log").read_text()):
        assert (text.count("Broken failed"), text.count("OSError: https://REDACTED@tracker refused REDACTED")) == (1, 1)


def test_training_does_not_wait_for_a_background_callback(tmp_path, monkeypatch, capsys):
    class Stuck(Behind):
        def start(self, run):
            released.wait(60)

    released = threading.Event()
    monkeypatch.setattr(follower, "QUIET_SECONDS", 0)
    monkeypatch.setattr(follower, "CLOSE_SECONDS", 0)
    assert follow(toy_config(tmp_path), tmp_path / "run", stuck := Stuck())["status"] == "finished"
    assert not stuck.lines
    released.set()
    assert "Stuck is still behind" in capsys.readouterr().err


def test_a_diverged_run_ends_as_that(tmp_path):
    notes = Notes()
    with pytest.raises(RunFailed):
        follow(toy_config(tmp_path, optimizer={"lr": 1e38}), tmp_path / "run", notes)
    assert notes.ends == [("run", "diverged")]
    assert list(notes.lines.values()) == [read_lines(tmp_path / "run/metrics.jsonl")]


def test_a_killed_sweep_makes_up_for_a_trial_whose_end_was_not_heard(tmp_path):
    class Deaf(Notes):
        def end(self, run, summary):
            if run.name != self.deaf_to:
                super().end(run, summary)
            else:
                raise ConnectionError

    config, notes = scripted_sweep(tmp_path, [[5], [6], [4]], steps=3), Deaf()
    config["search"]["scheduler"], notes.deaf_to = "none", "sweep/001"
    followed_sweep(config, tmp_path / "sweep", [notes], kill_during="002")
    notes.deaf_to = None
    followed_sweep(config, tmp_path / "sweep", [notes])
    assert notes.ends == [(name, "finished") for name in ("sweep/000", "sweep/002", "sweep/001", "sweep")]
    assert [notes.steps(id) for id in notes.runs] == [[1, 2, 3]] * 3
    assert len({run.sweep for run in notes.runs.values()}) == 1


def test_a_jobs_folder_may_be_replaced(tmp_path, monkeypatch):
    class Asks(Notes):
        def start(self, run):
            if not self.runs:
                copy.rmdir()
                copy.mkdir()
            self.runs[run.id] = run
            os.getcwd()

        def end(self, run, summary):
            self.ends.append(os.getcwd())

    train(toy_config(tmp_path), tmp_path / "run")
    (copy := tmp_path / "working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(copy)
    following = Callbacks([asks := Asks()], pytest.fail)
    following.start(str(tmp_path / "run"))
    following.close()
    assert asks.ends == [str(copy)]


@pytest.mark.parametrize("scheduler", ["pbt", "asha"])
def test_trials_that_pause_stay_one_run_each(tmp_path, scheduler):
    config, notes = population_sweep(tmp_path), Behind()
    config["search"]["scheduler"] = scheduler
    followed_sweep(config, tmp_path / "sweep", [notes])
    trials = runs.read_summary(str(tmp_path / "sweep"))["trials"]
    assert {trial["status"] for trial in trials} == {"finished", "pruned"}
    assert dict(notes.ends[:-1]) == {f"sweep/{trial['id']}": trial["status"] for trial in trials}
    assert len(notes.runs) == len(trials)
    for id, run in notes.runs.items():
        assert notes.lines[id] == read_lines(f"{run.folder}/metrics.jsonl")


@pytest.mark.parametrize(
    ("name", "message"),
    [("hooks.py", "should be FILE.py:Class"), ("hooks.py:Step", "Did you mean 'Steps'"), ("no.py:A", "cannot read")],
)
def test_a_misnamed_callback_is_refused_before_training(tmp_path, name, message):
    (tmp_path / "hooks.py").write_text(HOOKS)
    with pytest.raises(UserError, match=message):
        train(toy_config(tmp_path, tracking={"callbacks": [f"{tmp_path}/{name}"]}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_class_is_not_an_instance():
    with pytest.raises(UserError, match="give instances"):
        Callbacks([Notes], print)
