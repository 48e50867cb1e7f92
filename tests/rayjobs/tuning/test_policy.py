"""A sweep's decisions, with its trials run one at a time in this process."""

import errno
import json
import math
from contextlib import closing

import numpy as np
import pytest

import rayjobs
from rayjobs import checkpoints
from rayjobs.config.loading import load_config
from rayjobs.config.search import Search
from rayjobs.display import Display
from rayjobs.engine.device import local_device
from rayjobs.engine.group import Group
from rayjobs.hosts.gang import packed
from rayjobs.hosts.remote_worker import RemoteWorker
from rayjobs.job import Instruction, Report
from rayjobs.tuning.policy import Policy
from rayjobs.tuning.population import Population
from rayjobs.tuning.proposals import Proposals
from rayjobs.tuning.pruning import rungs_of
from rayjobs.tuning.surrogate import forecasts
from rayjobs.tuning.trials import Trial
from tests.support import assert_same_run, history, population_sweep, scripted_sweep, toy_config, train


def policy_of(config, out, overrides=()):
    loaded = load_config(config, overrides)
    return (Population if loaded.search.scheduler == "pbt" else Policy)(loaded, loaded.search, str(out), Display(), map)


def sweep(config, out, overrides=(), kill_during=None):
    """Returns the policy, and the trials that ran."""
    policy, ran = policy_of(config, out, overrides), []
    with closing(RemoteWorker(Group(local_device(0)))) as worker:
        while started := policy.start_next():
            trial, job, rungs = started
            ran.append(trial.id)
            for rung in [*rungs, None]:
                report = worker.run(packed(job), Instruction(rung or job.steps))
                if kill_during in (trial.id, len(ran)):
                    return policy, ran
                if not policy.hear(trial, report, rung):
                    break
    policy.summarise("finished")
    return policy, ran


def outcomes(policy):
    return [(trial.params, trial.status, trial.step, trial.value) for trial in policy.trials]


def test_asha_pauses_trials_and_promotes_the_best_third(tmp_path):
    curves = [[5, 5, 5], [6, 1, 1], [4, 4, 3.5, 3], [7], [8], [3, 3, 3, 2]]
    policy, ran = sweep(scripted_sweep(tmp_path, curves, steps=9), tmp_path / "sweep")
    assert policy.rungs == [1, 3]
    # The third is the first to be the best of three. It waits at the second rung until a better one passes it.
    assert ran == ["000", "001", "002", "003", "004", "005"]
    assert [each[1:] for each in outcomes(policy)] == [
        ("pruned", 1, 5),
        ("pruned", 1, 6),
        ("pruned", 3, 3.5),
        ("pruned", 1, 7),
        ("pruned", 1, 8),
        ("finished", 9, 2),
    ]
    assert sorted(path.parent.name for path in tmp_path.glob("sweep/trials/*/checkpoints")) == ["005"]
    assert rayjobs.load(tmp_path / "sweep").step == 4


def promoted_sweep(folder):
    """The first trial is the best, and is paused at both rungs. Dropout, a mix, a curriculum and an average are on."""
    config = population_sweep(folder)
    config["train"] = config["train"] | {"eval_every": 2, "metric": "score", "mode": "min", "ema": 0.5}
    config["task"]["every"] = 2
    return config | {
        "search": {"reduction": 3, "space": {"task.scores": {"grid": [[score, 9, score - 1] for score in range(2, 8)]}}}
    }


def test_a_promoted_trial_equals_one_that_ran_straight_through(tmp_path):
    policy, ran = sweep(promoted_sweep(tmp_path), tmp_path / "sweep")
    assert (policy.winner.id, ran.count("000")) == ("000", 3)
    train(tmp_path / "sweep/best.yaml", tmp_path / "straight")
    assert_same_run(tmp_path / "sweep/trials/000", tmp_path / "straight")


def test_a_trial_whose_checkpoint_was_deleted_retraces_its_steps(tmp_path):
    config = promoted_sweep(tmp_path)
    assert sweep(config, tmp_path / "sweep", {"search.trials": 2})[0].trials[1].step == 2
    assert not (tmp_path / "sweep/trials/001/checkpoints").exists()
    assert sweep(config, tmp_path / "sweep")[0].trials[1].step == 6
    train(config, tmp_path / "straight", {"task.scores": [3, 9, 2]})
    assert history(tmp_path / "sweep/trials/001") == history(tmp_path / "straight")[:6]


def test_paused_trials_do_not_fill_the_disk(tmp_path):
    config = scripted_sweep(tmp_path, [[score * 17 % 50] for score in range(50)], steps=3)
    policy, _ = sweep(config, tmp_path / "sweep", kill_during="049")
    paused = [trial.id for trial in policy.trials if trial.status == "pruned"]
    kept = [name for name in paused if (tmp_path / "sweep/trials" / name / "checkpoints").exists()]
    assert len(paused) > 25
    assert 0 < len(kept) <= 7


def test_a_kill_during_any_turn_changes_nothing(tmp_path):
    config = scripted_sweep(tmp_path, [[5, 5, 5], [6, 1, 1], [4, 4, 3.5, 3], [7], [8], [3, 3, 3, 2]], steps=9)
    whole, ran = sweep(config, tmp_path / "whole")
    for _ in ran:
        sweep(config, tmp_path / "parts", kill_during=2)
    assert outcomes(sweep(config, tmp_path / "parts")[0]) == outcomes(whole)


@pytest.mark.parametrize("change", [{"id": "../x"}, {"params": {"task.type": "theirs.py:Task"}}, {"rungs": 3}])
def test_a_damaged_record_is_named(tmp_path, change):
    config, record = scripted_sweep(tmp_path, [[1], [2]], steps=1), tmp_path / "sweep/trials/001/trial.json"
    sweep(config, tmp_path / "sweep")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(rayjobs.UserError, match=r"001/trial\.json is damaged"):
        sweep(config, tmp_path / "sweep")


def test_a_full_disk_stops_the_sweep_and_blames_no_trial(tmp_path, monkeypatch):
    def full(folder, *_):
        raise OSError(errno.ENOSPC, "No space left on device", folder)

    config = scripted_sweep(tmp_path, [[1], [2]], steps=1)
    with monkeypatch.context() as patched, pytest.raises(rayjobs.RunFailed, match=r"cannot write .*trials/000"):
        patched.setattr(checkpoints, "publish", full)
        sweep(config, tmp_path / "sweep")
    assert sweep(config, tmp_path / "sweep")[1] == ["000", "001"]


@pytest.mark.parametrize("algorithm", ["random", "optuna", "gp"])
def test_a_resumed_sweep_remembers_what_it_learned(tmp_path, algorithm):
    space = {
        "optimizer.lr": {"loguniform": [0.01, 3]},
        "task.width": {"randint": [2, 9]},
        "task.dropout": {"choice": [0, 0.5]},
    }
    config = toy_config(
        tmp_path, train={"steps": 9, "eval_every": 1}, search={"trials": 11, "algorithm": algorithm, "space": space}
    )
    whole, _ = sweep(config, tmp_path / "whole")
    sweep(config, tmp_path / "parts", kill_during="003")
    sweep(config, tmp_path / "parts", {"search.trials": 9}, kill_during="008")
    parts, ran = sweep(config, tmp_path / "parts")
    assert ran[0] == "008"
    assert outcomes(parts) == outcomes(whole)
    assert {trial.status for trial in whole.trials} == {"finished", "pruned"}
    assert whole.trials[0].params == {"optimizer.lr": 0.5, "task.width": 8, "task.dropout": 0}
    assert train(tmp_path / "whole/best.yaml", tmp_path / "again")["best"]["value"] == whole.winner.value
    with pytest.raises(rayjobs.UserError, match=r"search\.space\.optimizer\.lr"):
        sweep(config, tmp_path / "parts", {"search.space.optimizer.lr": {"uniform": [0, 1]}})


@pytest.mark.parametrize(("mode", "winner"), [("min", 0.4), ("max", 0.7)])
def test_a_score_that_is_not_finite_never_wins(tmp_path, mode, winner):
    policy, _ = sweep(
        scripted_sweep(tmp_path, [["nan"], [0.7], [0.4], ["inf"]], steps=1, mode=mode), tmp_path / "sweep"
    )
    assert [trial.status for trial in policy.trials] == ["diverged", "finished", "finished", "diverged"]
    assert policy.winner.value == pytest.approx(winner)


def test_the_best_score_and_its_checkpoint_are_one_moment(tmp_path):
    config = scripted_sweep(tmp_path, [[0.9, 0.2, 0.8], [0.6, 0.5, 0.4]], steps=9, every=3)
    policy, _ = sweep(config, tmp_path / "sweep", {"train.save_every": 2, "train.keep": 1, "search.scheduler": "none"})
    best = policy.summarise("finished")["best"]
    assert (best["id"], best["step"], best["checkpoint"]) == ("000", 6, f"trials/000/{checkpoints.name_of(6)}")
    assert rayjobs.load(tmp_path / "sweep" / best["checkpoint"]).evaluate()["score"] == pytest.approx(0.2)


def test_the_next_best_finishes_if_the_leader_diverges(tmp_path):
    policy, _ = sweep(scripted_sweep(tmp_path, [[1, 1, 1, "nan"], [2, 2, 2, 2], [3]], steps=9), tmp_path / "sweep")
    assert [trial.status for trial in policy.trials] == ["diverged", "finished", "pruned"]


def test_a_bug_in_every_trial_ends_the_sweep_and_one_in_some_does_not(tmp_path):
    config = toy_config(tmp_path, search={"trials": 50, "space": {"optimizer.lr": {"uniform": [0.1, 1]}}})
    policy, ran = sweep(config, tmp_path / "all", {"task.fail_at": 2})
    assert (len(ran), policy.winner) == (4, None)

    space = {"task.fail_at": {"grid": [2, 0]}, "optimizer.lr": {"grid": [0.1, 0.2, 0.3, 0.4, 0.5]}}
    policy, _ = sweep(config | {"search": {"space": space}}, tmp_path / "some")
    assert [trial.status for trial in policy.trials] == ["failed"] * 5 + ["finished"] * 5


def test_quick_failures_do_not_stop_trials_that_have_yet_to_report(tmp_path):
    policy = policy_of(scripted_sweep(tmp_path, [[score] for score in range(9)], steps=9), tmp_path / "sweep")
    *doomed, (healthy, _, _) = (policy.start_next() for _ in range(5))
    for trial, _, _ in doomed:
        policy.hear(trial, Report("failed", error="too wide"))
    assert (policy.reached_target(), policy.start_next()) == (False, None)
    assert policy.hear(healthy, Report("running", step=1))
    assert policy.start_next()[0].id == "005"


def test_only_losses_with_no_new_checkpoint_count_against_a_trial(tmp_path):
    policy = policy_of(scripted_sweep(tmp_path, [[1]], steps=9), tmp_path / "sweep", {"resources.restarts": 1})
    with closing(RemoteWorker(Group(local_device(0)))) as worker:
        for step in (1, 2, 3, 3):
            trial, job, _ = policy.start_next()
            worker.run(packed(job), Instruction(step))
            policy.lost(trial)
    assert (trial.status, trial.losses, "lost 2 time(s)" in trial.error) == ("failed", 4, True)


def test_a_trial_in_another_phase_is_not_compared(tmp_path):
    policy = policy_of(scripted_sweep(tmp_path, [[1], [2]], steps=9), tmp_path / "sweep")
    (ahead, _, _), (usual, _, _) = policy.start_next(), policy.start_next()
    best = {"metric": "score", "mode": "min", "metrics": {}, "checkpoint": None}
    assert policy.hear(ahead, Report("running", 1, "later", best=best | {"value": 0.1}), 1)
    assert policy.hear(usual, Report("running", 1, "train", best=best | {"value": 100}), 1)
    assert (ahead.rungs, usual.rungs) == ([(1, None)], [(1, 100)])


def test_trials_get_equal_steps_and_share_prepared_data(tmp_path):
    space = {"sources.b.ratio": {"grid": [0, 3]}, "task.most": {"grid": [1000, 5]}}
    config = toy_config(tmp_path, {"a": 16, "b": 16}, train={"steps": None, "epochs": 2}, search={"space": space})
    assert [trial.step for trial in sweep(config, tmp_path / "sweep")[0].trials] == [7] * 4
    assert len(list(tmp_path.glob("cache/train-*"))) == 4


def test_a_target_ends_the_sweep(tmp_path):
    policy, ran = sweep(scripted_sweep(tmp_path, [[3], [1], [0.5]], steps=1), tmp_path / "sweep", {"search.target": 2})
    assert (ran, policy.winner.value, policy.remaining()) == (["000", "001"], 1, 0)


def test_rungs_lie_on_evaluations():
    space = {"seed": {"choice": [1]}}
    assert rungs_of(Search(space=space), list(range(10, 101, 10))) == [10, 30, 50]
    assert rungs_of(Search(space=space, reduction=3), list(range(10, 101, 10))) == [10, 30]
    assert rungs_of(Search(space=space, reduction=2, grace=20), list(range(5, 161, 5))) == [20, 40, 80]
    assert rungs_of(Search(space=space), [50, 100]) == [50]
    assert rungs_of(Search(space=space), [100]) == []


def test_a_long_warm_up_is_judged_later(tmp_path):
    space = {"schedule.warmup": {"grid": [0, 0.5]}, "train.eval_every": {"grid": [10, 100]}}
    config = toy_config(tmp_path, train={"steps": 100, "eval_every": 10}, schedule={"type": "linear"})
    policy = policy_of(config | {"search": {"space": space, "reduction": 3}}, tmp_path / "sweep")
    # Without warm-up, 19% and 51% of the rate's sum are used by steps 10 and 30. With it, t steps use t² / 5,000.
    assert [policy.start_next()[2] for _ in range(4)] == [[10, 30], [], [30, 50], []]


def test_a_paused_trial_is_forecast_to_gain_as_those_that_went_on():
    curves = np.array([[10, 7, 6], [12, 10, np.nan], [11, np.nan, np.nan], [np.nan] * 3])
    assert forecasts(curves).tolist() == [6, 10 - 1, 11 - 2.5 - 1, math.inf]


@pytest.mark.parametrize("model", ["gp", "optuna"])
def test_a_model_closes_in_on_a_minimum_sooner_than_chance(tmp_path, model):
    def late_distance(algorithm):
        space = {"optimizer.lr": {"loguniform": [1e-5, 1]}}
        config = load_config(toy_config(tmp_path, search={"trials": 30, "algorithm": algorithm, "space": space}))
        proposals, trials = Proposals(config, config.search), []
        for number in range(30):
            params = proposals.next(trials)
            assert 1e-5 <= params["optimizer.lr"] <= 1
            trials.append(
                Trial(
                    str(number),
                    params,
                    "finished",
                    best={"value": abs(math.log10(params["optimizer.lr"]) + 3), "mode": "min"},
                    ended=0,
                )
            )
        return sum(trial.value for trial in trials[15:])

    assert late_distance(model) < late_distance("random") * 0.7


def test_a_time_budget_ends_the_sweep_once_it_has_a_winner(tmp_path):
    policy, ran = sweep(
        scripted_sweep(tmp_path, [["nan"], [1], [0.5]], steps=9), tmp_path / "sweep", {"search.time": "0s"}
    )
    assert (ran, policy.winner.value) == (["000", "001"], 1)


def test_a_proxy_sweeps_values_apply_to_a_larger_config(tmp_path):
    config = toy_config(
        tmp_path, search={"space": {"optimizer.lr": {"grid": [0.01, 0.7]}, "batch.size": {"grid": [9]}}}
    )
    sweep(config, tmp_path / "sweep")
    rayjobs.train(
        config, {"task.width": 32, "batch.size": 4}, out=tmp_path / "large", in_process=True, best_of=tmp_path / "sweep"
    )
    used = rayjobs.load(tmp_path / "large").config
    assert (used.optimizer.lr, used.task.width, used.batch.size) == (0.7, 32, 4)


def test_a_population_resumes_and_its_winners_schedule_replays(tmp_path):
    config = population_sweep(tmp_path)
    whole, _ = sweep(config, tmp_path / "whole")
    assert [trial.status for trial in whole.trials].count("finished") == 4
    assert len(whole.trials) == 4 + len(whole.rungs) == 9
    winner = whole.winner
    assert winner.changes
    assert winner.params["task.width"] == winner.start["task.width"]
    assert train(tmp_path / "whole/best.yaml", tmp_path / "again")["best"]["value"] == winner.value
    assert_same_run(tmp_path / "whole/trials" / winner.id, tmp_path / "again")

    for turns in (3, 2, 1, 6, 4):
        sweep(config, tmp_path / "parts", kill_during=turns)
    assert outcomes(sweep(config, tmp_path / "parts")[0]) == outcomes(whole)
