"""`tune`: a sweep, from its config to its ranked table."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from rayjobs import runs
from rayjobs.callbacks import Callback, Callbacks
from rayjobs.config.loading import ConfigLike, Overrides, load_config, with_values
from rayjobs.display import Display, duration, number, short, table
from rayjobs.errors import RunFailed, Stopped, UserError
from rayjobs.hosts.cluster import Cluster
from rayjobs.signals import StopRequest, stop_request
from rayjobs.tracking import trackers
from rayjobs.training import describe_data, output_folder, owning, resume_hint
from rayjobs.tuning.trials import ranked

if TYPE_CHECKING:
    from rayjobs.tuning.policy import Policy

TABLE_ROWS = 20


def tune(
    config: ConfigLike,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Run the sweep, or resume what is in `out`, and return its summary.

    Raises `UserError` for a bad config or input, and `RunFailed` if no trial finishes.
    """
    loaded, out = load_config(config, overrides), output_folder(config, out)
    if not (search := loaded.search):
        raise UserError(
            "the config has no `search` section. Add one, such as search: "
            "{space: {optimizer.lr: {loguniform: [1e-4, 1e-2]}}}"
        )
    if search.metric or search.mode:
        loaded = with_values(loaded, {"train.metric": search.metric or loaded.train.metric, "train.mode": search.mode})
    with stop_request() as stop, Display() as display, ExitStack() as stack:
        from rayjobs import starting
        from rayjobs.tuning.policy import Policy
        from rayjobs.tuning.population import Population

        cluster = Cluster(display, stop, loaded.resources)
        loaded.cache = starting.cache_folder(loaded, None if cluster.embedded else out)
        starting.checked_preparation(loaded, loaded.cache)
        following = stack.enter_context(closing(Callbacks([*callbacks, *trackers(loaded.tracking)], display.say)))
        stack.enter_context(owning(out, display))
        stack.enter_context(closing(cluster))
        cluster.check(loaded)
        policy = (Population if search.scheduler == "pbt" else Policy)(
            loaded, search, out, display, cluster.map, following
        )
        runs.write_config(out, loaded)
        describe_data(policy.prepared, display)
        if policy.remaining() or not policy.winner:
            _run(policy, cluster, stop)
        return _conclude(policy, stop, resume_hint("tune", config, overrides, out))


def _run(policy: "Policy", cluster: Cluster, stop: StopRequest) -> None:
    policy.config.resources = resources = cluster.resolve(policy.config, alone=False)
    from rayjobs.tuning.on_tune import run_on_tune

    room = cluster.capacity().workers_at_most(resources) // resources.worker_range[0]
    slots = max(min(room, policy.search.concurrency or room, policy.remaining()), 1)
    rungs = f"{policy.at_rungs} at step {', '.join(map(str, policy.rungs[:10]))}" if policy.rungs else "no pruning"
    trials = f"{policy.remaining()} {'more ' if policy.trials else ''}trials of {policy.config.train.steps:,} steps"
    policy.display.say(f"sweeping in {short(policy.out)}: {trials}, {slots} at a time, {rungs}")
    policy.summarise("running")
    cluster.workers_hold_cpus = True
    try:
        with stop.deferred():
            run_on_tune(policy, resources, slots, stop, attached=cluster.attached)
    finally:
        policy.stop_running()


def _conclude(policy: "Policy", stop: StopRequest, hint: str) -> dict[str, Any]:
    winner, say = policy.winner, policy.display.say
    counts = ", ".join(
        f"{count} {status}" for status, count in Counter(trial.status for trial in policy.trials).items()
    )
    if stop.signal:
        policy.summarise("stopped")
        raise Stopped(stop.signal, f"stopped ({counts or 'no trial started'}). {hint}")
    summary = policy.summarise("finished" if winner else "failed")
    errors = list(dict.fromkeys(trial.error for trial in policy.trials if trial.status == "failed"))
    if not winner or not winner.best:
        cause = (
            f"\n{errors[0]}" if errors else " Scores that are not finite count as diverged; try lower learning rates."
        )
        message = f"no trial finished ({counts}){', so the sweep stopped early' if policy.hopeless() else ''}.{cause}"
        runs.update_summary(policy.out, {"error": message})
        raise (UserError if errors and policy.users_error else RunFailed)(message)
    rows = [
        (trial.id, trial.status, trial.step, trial.value, *trial.params.values()) for trial in ranked(policy.trials)
    ]
    say(f"\n{table([('trial', 'status', 'step', winner.best['metric'], *winner.params), *rows[:TABLE_ROWS]])}\n")
    if errors:
        failed = [trial.id for trial in policy.trials if trial.status == "failed"]
        say(
            f"failed: trial {', '.join(failed[:10])}{', ...' if failed[10:] else ''}: "
            f"{str(errors[0]).splitlines()[-1]} (more in {short(policy.out)}/summary.json)"
        )
    say(f"{counts} in {duration(policy.ledger.seconds)}; ranked by {summary['ranking']}")
    say(f"best: trial {winner.id}, {winner.best['metric']} {number(winner.value)} at step {winner.best['step']:,}")
    say(f"model: {short(policy.out)}/{summary['best']['checkpoint']}")
    say(f"config: {short(policy.out)}/best.yaml")
    say(f"report: {short(policy.out)}/report.html")
    return summary
