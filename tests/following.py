"""A sweep with callbacks, run one trial at a time in this process."""

from contextlib import closing

from rayjobs.callbacks import Callbacks
from rayjobs.config.loading import load_config
from rayjobs.display import Display
from rayjobs.engine.device import local_device
from rayjobs.engine.group import Group
from rayjobs.engine.worker import Worker
from rayjobs.job import Instruction
from rayjobs.tuning.policy import Policy
from rayjobs.tuning.population import Population


def followed_sweep(config, out, callbacks, kill_during=None):
    loaded, following = load_config(config), Callbacks(callbacks, print)
    kind = Population if loaded.search.scheduler == "pbt" else Policy
    policy = kind(loaded, loaded.search, str(out), Display(), map, following)
    with closing(Worker(Group(local_device(0)))) as worker:
        while started := policy.start_next():
            trial, job, rungs = started
            for rung in [*rungs, None]:
                report = worker.carry_out(job, Instruction(rung or job.steps))
                if trial.id == kill_during:
                    return
                if not policy.hear(trial, report, rung):
                    break
    policy.summarise("finished")
    following.close()
