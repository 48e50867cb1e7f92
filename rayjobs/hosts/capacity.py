"""What a cluster can hold, now or once it has grown."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import ray
import yaml

from rayjobs.config.schema import Resources
from rayjobs.errors import UserError

Shape = tuple[tuple[str, float], ...]
"""One node's resources."""

UNSEEN_RUNS = 8
"""How many runs at once a cluster of unknown size is asked for."""


def worker_needs(resources: Resources) -> dict[str, float]:
    needs = {"CPU": float(resources.cpus or 1), "GPU": resources.gpus or 0.0}
    if resources.accelerator_type:
        needs[f"accelerator_type:{resources.accelerator_type}"] = 0.001
    return {name: amount for name, amount in needs.items() if amount}


def describe(resources: dict[str, float]) -> str:
    parts = [f"{amount:g} {name}" if name in ("CPU", "GPU") else name for name, amount in resources.items()]
    return " + ".join(parts) or "no CPU"


def _shape(resources: dict[str, float]) -> Shape:
    kept = (name for name in resources if name in ("CPU", "GPU") or name.startswith("accelerator_type:"))
    return tuple((name, float(resources[name])) for name in sorted(kept) if resources[name])


def _fitting(nodes: Counter[Shape], needs: dict[str, float]) -> int:
    return sum(
        count * min(math.floor(dict(shape).get(name, 0) / amount + 1e-9) for name, amount in needs.items())
        for shape, count in nodes.items()
    )


def _launcher_file() -> str | None:
    """The config of this cluster's autoscaler, if that runs on this node. Ray tells nobody its node types."""
    import psutil  # Ray's own copy

    address = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    lines = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    options = [each for line in lines if address in line for each in line]
    return next((each.partition("=")[2] for each in options if each.startswith("--autoscaling-config=")), None)


def growth() -> Counter[Shape] | None:
    """The most nodes that the cluster can have: nothing for a fixed one, and None where only its autoscaler knows."""
    if not (file := _launcher_file()):
        # KubeRay's autoscaler is in another container, but it labels the nodes.
        return None if any("ray.io/node-group" in node["Labels"] for node in ray.nodes()) else Counter()
    launcher, at_most = yaml.safe_load(Path(file).expanduser().read_bytes()), Counter[Shape]()
    for name, kind in launcher["available_node_types"].items():
        count = kind.get("max_workers", launcher["max_workers"]) + (name == launcher["head_node_type"])
        if count and not kind.get("resources"):
            return None
        at_most[_shape(kind["resources"])] += count
    return at_most


@dataclass(frozen=True)
class Capacity:
    now: Counter[Shape]
    at_most: Counter[Shape] | None

    @classmethod
    def of_cluster(cls, *, with_growth: bool = False) -> "Capacity":
        now = Counter(_shape(node["Resources"]) for node in ray.nodes() if node["Alive"])
        return cls(now, growth() if with_growth else Counter())

    def workers_now(self, resources: Resources) -> int:
        return _fitting(self.now, worker_needs(resources))

    def workers_at_most(self, resources: Resources) -> int:
        hoped = UNSEEN_RUNS * resources.worker_range[1]
        return max(
            self.workers_now(resources),
            hoped if self.at_most is None else _fitting(self.at_most, worker_needs(resources)),
        )

    def require(self, resources: Resources) -> None:
        """Refuse a request that no amount of waiting would meet."""
        wanted, room = resources.worker_range[0], self.workers_at_most(resources)
        if room < wanted:
            have = f"The cluster has {_listed(self.now)}"
            grown = f", and can grow to {_listed(self.at_most)}" if self.at_most else ""
            raise UserError(
                f"resources: wanted {wanted} worker(s) of {describe(worker_needs(resources))} each, "
                f"and only {room} fit. {have}{grown}. Lower resources.workers, cpus or gpus."
            )


def _listed(nodes: Counter[Shape]) -> str:
    return ", ".join(f"{count} node(s) with {describe(dict(shape))}" for shape, count in nodes.items())
