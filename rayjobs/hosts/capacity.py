"""What a cluster can hold, now or once it has grown."""

import math
from collections import Counter
from dataclasses import dataclass

import ray

from rayjobs.config.schema import Resources
from rayjobs.errors import UserError

Shape = tuple[tuple[str, float], ...]
"""One node's resources."""

UNBOUNDED = 10_000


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


@dataclass(frozen=True)
class Capacity:
    now: Counter[Shape]
    at_most: Counter[Shape]

    @classmethod
    def of_cluster(cls) -> "Capacity":
        now = Counter(_shape(node["Resources"]) for node in ray.nodes() if node["Alive"])
        at_most: Counter[Shape] = Counter()
        # Only an autoscaler reports node groups, and Ray has no public call for them.
        for group in getattr(ray._private.state.state.get_cluster_config(), "node_group_configs", ()):
            at_most[_shape(dict(group.resources))] += group.max_count if group.max_count >= 0 else UNBOUNDED
        return cls(now, at_most)

    def workers_now(self, resources: Resources) -> int:
        return _fitting(self.now, worker_needs(resources))

    def workers_at_most(self, resources: Resources) -> int:
        return max(self.workers_now(resources), _fitting(self.at_most, worker_needs(resources)))

    def require(self, resources: Resources) -> None:
        """Refuse a request that no amount of waiting would meet."""
        wanted, room = resources.worker_range[0], self.workers_at_most(resources)
        if room < wanted:
            have = f"The cluster has {_listed(self.now)}"
            grown = f", and can grow to {_listed(self.at_most)}" if self.at_most - self.now else ""
            raise UserError(
                f"resources: wanted {wanted} worker(s) of {describe(worker_needs(resources))} each, and only {room} fit. {have}{grown}. Lower resources.workers, cpus or gpus."
            )


def _listed(nodes: Counter[Shape]) -> str:
    return ", ".join(f"{count} node(s) with {describe(dict(shape))}" for shape, count in nodes.items())
