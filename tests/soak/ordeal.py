"""One command, run again and again under blows until it finishes."""

import os
import signal
import time
from array import array
from collections import Counter

from rayjobs import checkpoints, runs
from tests.soak import disk, processes
from tests.soak.checks import Ledger, run_folders
from tests.soak.processes import wait
from tests.support import trace

FRESH_BEATS = 6
"""So many since the last blow show that the work has recovered, and is not just a survivor's last step."""


class Ordeal:
    def __init__(self, case, config, folder, variables, nodes):
        self.folder = folder
        self.variables = variables
        self.nodes = nodes
        self.beats = folder.with_suffix(".beats")  # like the logs, beside the disk that may fill
        self.beats.touch()
        self.out = folder / "out"
        self.ledger = Ledger(self.out, folder / "cache")
        self.arguments = [case.command, str(config), f"cache={folder}/cache", f"task.beats={self.beats}"]
        self.arguments += ["--out", str(self.out), *["--in-process"] * case.in_process]
        self.driver = None
        self.starts = 0
        self.startup = 0.0
        """The seconds from taking the folder to the first beat."""
        self.unnamed = None
        """A damaged file that the next command must name."""

    @property
    def done(self):
        return self.beats.stat().st_size // 8

    @property
    def log(self):
        return self.folder.with_suffix(f".{self.starts}.log")

    def workers(self):
        return array("Q", self.beats.read_bytes())

    def start(self):
        self.starts += 1
        self.driver = processes.start(self.arguments, self.log, self.variables)

    def until(self, condition, what):
        """Returns whether the command is still running."""
        wait(lambda: condition() or not self.driver.is_alive(), what)
        return self.driver.is_alive()

    def until_owner(self):
        return self.until(lambda: processes.holds(self.driver.pid, self.out / ".lock"), "the folder to be taken")

    def undisturbed(self):
        self.start()
        if self.arguments[0] != "prepare":
            self.until_owner()
        began = time.monotonic()
        self.until(lambda: self.done, "the work to start")
        self.startup = time.monotonic() - began
        self.finish()

    def suffer(self, blows, twin, rng):
        """Deal each blow at a random point of the work. Returns those that hit: after which work was still done."""
        dealt, since = [], 0
        for blow, point in zip(blows, sorted(rng.uniform(0, 0.9 * twin.done) for _ in blows), strict=True):
            if blow == "starting driver":
                self.stop_driver()
            if not self.driver:
                self.start()
            if blow == "starting driver":
                alive, delay = self.until_owner(), rng.uniform(0, twin.startup)
            else:
                goal = max(point, since + FRESH_BEATS)
                alive, delay = self.until(lambda goal=goal: self.done >= goal, "progress"), rng.uniform(0, 0.02)
            time.sleep(delay)
            if not alive:
                break
            self.ledger.review()
            if self._deal(blow, rng):
                dealt.append((blow, self.done))
                if blow == "node":
                    self.nodes.add()
            since = self.done
            self.ledger.review()
        self.finish()
        return Counter(blow for blow, done in dealt if self.done > done)

    def _deal(self, blow, rng):
        worker = rng.choice(self.workers()[-2:] or [0])
        if blow == "worker":
            return processes.kill([worker])
        if blow == "node":
            return self.nodes.kill(worker)
        if blow == "Ctrl-C":
            return self._interrupt()
        if blow == "full disk":
            return self._fill_disk()
        return self.stop_driver() and (blow != "damage" or self._damage(rng))

    def stop_driver(self):
        if not self.driver:
            return False
        self.driver.kill()
        return self._ended((0, -9)) == -9

    def _ended(self, expected):
        wait(lambda: not self.driver.is_alive(), "the command to end")
        code, said, self.driver = self.driver.exitcode, self.log.read_text(), None
        assert code in expected and "Traceback" not in said, f"exit code {code}:\n{said}"
        # A cluster's own processes stay, but none that worked for the command.
        processes.assert_gone(set(self.workers()) if self.nodes else None)
        # A command that is killed early may not have got to say so.
        if self.unnamed and code == 0:
            assert str(self.unnamed) in said, f"{self.unnamed} was damaged, and is not named:\n{said}"
        self.unnamed = None
        return code

    def _interrupt(self):
        os.kill(self.driver.pid, signal.SIGINT)
        if not self._ended((0, 128 + signal.SIGINT)):
            return False
        summary, said = runs.read_summary(str(self.out)), self.log.read_text()
        assert f"stopped at step {summary['step']}, and saved. To resume: rayjobs train" in said, said
        assert checkpoints.published(str(self.out))[-1] == summary["step"] >= trace(self.out)[-1]["step"]
        return True

    def _fill_disk(self):
        wait(lambda: disk.fill(self.folder / "ballast") or not self.driver.is_alive(), "the full disk to be noticed")
        said, code = self.log.read_text(), self._ended((0, 1, 2))
        (self.folder / "ballast").unlink()
        error = said.rpartition("error: ")[2]
        assert not code or ("No space left" in error and str(self.folder) in error), said
        return bool(code)

    def _damage(self, rng):
        """The newest checkpoint of a run that is under way, if it has another to go back to."""
        self.ledger.review()
        for run in run_folders(self.out):
            under_way = run == self.out or self.ledger.trials.get(run, {}).get("status") == "running"
            if under_way and len(steps := checkpoints.published(str(run))) > 1:
                folder = run / checkpoints.name_of(steps[-1])
                self.unnamed = rng.choice(sorted(folder.glob("[!.]*")))
                disk.damage(self.unnamed, rng)
                self.ledger.damaged.add(folder)
                self.ledger.newest[run] = steps[-2]
                return True
        return False

    def finish(self):
        if not self.driver:
            self.start()
        self._ended((0,))
        self.ledger.review()
