"""Kill drivers, workers and nodes at random moments, fill the disk and damage checkpoints. Nothing published may be
lost, each result must equal its undisturbed twin bit for bit, and no process may be left behind. Linux only."""

import argparse
import math
import multiprocessing
import os
import random
import re
import secrets
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch._dynamo  # the optimisers import it, which each forked command would otherwise pay for

from rayjobs.config.document import Document
from rayjobs.display import duration, table
from tests.cluster.fixed import fixed_cluster
from tests.soak import disk, processes
from tests.soak.cases import CASES, KILLS
from tests.soak.checks import assert_twins
from tests.soak.ordeal import Ordeal
from tests.support import write_config

KINDS = (*KILLS, "Ctrl-C", "damage", "full disk")
BLOWS_PER_ROUND = 10
IDLE_ROUNDS = 4


class Nodes:
    def __init__(self, count, stack):
        # Ray would take 15 s to be sure of each death.
        _, self.reach, self._node = stack.enter_context(fixed_cluster({"RAY_health_check_period_ms": "500"}))
        self._stack = stack
        self.started = []
        for _ in range(count):
            self.add()

    def add(self):
        self.started.append(self._stack.enter_context(self._node(f"node{len(self.started)}", 1)).pid)
        processes.AWAITED.update(self.started)

    def kill(self, worker):
        """Kill every process of a worker's node, as the loss of its machine would."""
        for node in self.started:
            if worker in (family := processes.descendants(node)):
                processes.kill({node, *family})
                return True
        return False


def rounds(case, wanted, folder, rng, hit):
    """Run the twin, and then the same command under blows until all that are wanted have hit."""
    document = Document(case.config(folder))
    for key, value in case.settings.items():
        document.set(key, value, case.name)
    config = write_config(folder / "config.yaml", document.values)
    with ExitStack() as stack:
        nodes = Nodes(case.nodes, stack) if case.nodes else None
        variables = nodes.reach if nodes else {}
        plain = replace(case, in_process=True) if case.command == "prepare" else case  # the same shards, sooner
        twin = Ordeal(plain, config, folder / "twin", variables, nodes)
        twin.undisturbed()
        idle = number = 0
        while blows := list((wanted - hit).elements()):
            blows, number = rng.sample(blows, min(len(blows), BLOWS_PER_ROUND)), number + 1
            (place := folder / f"round{number}").mkdir()
            with disk.small_disk(place) if "full disk" in blows else nullcontext():
                found = Ordeal(case, config, place, variables, nodes).suffer(blows, twin, rng)
                assert_twins(case.command, place, twin.folder)
            hit += found
            print(f"{case.name}: {hit.total()} of {wanted.total()} blows survived", flush=True)
            idle = 0 if found else idle + 1
            assert idle < IDLE_ROUNDS, f"{blows} never hit live work"
    processes.assert_gone()


def soak(case, wanted, folder, seed):
    """In a process of its own, whose descendants are this case's and no other's."""
    processes.adopt_orphans()
    if wanted["full disk"] and not disk.can_mount():
        print(f"{case.name}: the disk is not filled, since that needs mount namespaces, and so root", flush=True)
        del wanted["full disk"]
    # Ray's folder outlasts a killed driver. It follows TMPDIR only if that is as short as this.
    os.mkdir(scratch := f"/tmp/{secrets.token_urlsafe(3)}", 0o700)
    os.environ["TMPDIR"] = scratch
    hit, began, fault = Counter(), time.monotonic(), None
    try:
        rounds(case, wanted, folder, random.Random(f"{seed} {case.name}"), hit)
    except Exception:
        fault = traceback.format_exc()
    finally:
        while left := processes.descendants():
            processes.kill(left)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        shutil.rmtree(scratch, ignore_errors=True)
        if isinstance(sys.exception(), KeyboardInterrupt):
            os._exit(1)  # or the pool would hand this process the next case
    return hit, time.monotonic() - began, fault


def plan(cases, kills, rng):
    """Each case's blows. All that are listed make 100 kills; fewer are a random part of them."""
    listed = [(case.name, kind) for case in cases for kind in Counter(case.blows).elements()]
    deadly, other = ([each for each in listed if (each[1] in KILLS) == wanted] for wanted in (True, False))
    times = math.ceil(kills / len(deadly))
    chosen = rng.sample(deadly * times, kills) + rng.sample(other * times, len(other) * kills // len(deadly))
    return {case.name: Counter(kind for name, kind in chosen if name == case.name) for case in cases}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--jobs", type=int, default=2, help="cases at a time")
    arguments = parser.parse_args()
    if arguments.kills < 1 or not (cases := [case for case in CASES if re.search(arguments.only, case.name)]):
        parser.error(f"give at least one kill, and part of one of: {', '.join(case.name for case in CASES)}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that each case still ends what it started
    torch.set_num_threads(1)
    os.environ |= {"PYTHONPATH": str(processes.ROOT), "OMP_NUM_THREADS": "1"}
    wanted, began = plan(cases, arguments.kills, random.Random(arguments.seed)), time.monotonic()
    folder, rows, total, failed = Path(tempfile.mkdtemp(prefix="soak")).resolve(), [], Counter(), False
    with ExitStack() as stack:
        pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork"))
        stack.callback(pool.shutdown, cancel_futures=True)
        running = {
            pool.submit(soak, case, wanted[case.name], folder / case.name.replace(" ", "-"), arguments.seed): case.name
            for case in cases
            if wanted[case.name]
        }
        for each in as_completed(running):
            hit, seconds, fault = each.result()
            if fault:
                print(f"{running[each]}: FAILED\n{fault}", flush=True)
            rows.append((running[each], *(hit[kind] or None for kind in KINDS), duration(seconds)))
            total, failed = total + hit, failed or bool(fault)
    last = ("all", *(total[kind] for kind in KINDS), duration(time.monotonic() - began))
    print(f"\n{table([('survived', *KINDS, 'time'), *sorted(rows), last])}\n")
    print(f"{sum(total[kind] for kind in KILLS)} of {arguments.kills} kills survived, with seed {arguments.seed}")
    if failed:
        sys.exit(f"The folders and logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
