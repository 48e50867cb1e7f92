import os
import subprocess
import time
import uuid
from unittest.mock import patch

import pytest

from cluster.local import RAY, local_cluster
from tests.support import environment

# A node that is killed or drained may still count against its type's limit, so the test that drains the GPU node is
# the last to need one, and there are CPU nodes to spare.
NODE_TYPES = {"cpu": (4, {"CPU": 1}), "gpu": (1, {"CPU": 1, "GPU": 1})}


class Rehearsal:
    """The local autoscaling cluster, driven as a user would drive it."""

    def __init__(self, reach, storage):
        from ray.job_submission import JobSubmissionClient

        self.reach = reach
        self.storage = storage
        self.client = JobSubmissionClient(
            reach["RAY_API_SERVER_ADDRESS"], headers={"Authorization": f"Bearer {reach['RAY_AUTH_TOKEN']}"}
        )

    def ray(self, *arguments, cwd=None):
        done = subprocess.run(
            [RAY, *map(str, arguments)], cwd=cwd, env=environment(self.reach), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submit(self, project, *arguments):
        name = uuid.uuid4().hex
        self.ray(
            "job",
            "submit",
            "--no-wait",
            "--submission-id",
            name,
            "--working-dir",
            ".",
            "--",
            "python",
            "-m",
            "rayjobs",
            *arguments,
            cwd=project,
        )
        return name

    def log(self, job):
        return self.client.get_job_logs(job)

    def until(self, condition, job=None, seconds=240):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, job and self.log(job)
            assert not job or not self.client.get_job_status(job).is_terminal() or condition(), self.log(job)
            time.sleep(0.3)
        return found

    def outcome(self, job):
        self.until(lambda: self.client.get_job_status(job).is_terminal(), job)
        return str(self.client.get_job_status(job))

    def workers(self):
        """The live worker nodes, by id."""
        found = self.client._do_request("GET", "/api/v0/nodes").json()["data"]["result"]["result"]
        return {node["node_id"]: node for node in found if node["state"] == "ALIVE" and not node["is_head_node"]}


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    storage = tmp_path_factory.mktemp("storage")
    # Between nodes, torch's rendezvous looks its peers' names up. No query is to leave the machine.
    quiet = {"RES_OPTIONS": "attempts:0", "AWS_EC2_METADATA_DISABLED": "true"}
    with patch.dict(os.environ, quiet), local_cluster(NODE_TYPES, 8, str(storage)) as reach:
        yield Rehearsal(reach, storage)
