"""The nodes of `local.py`'s cluster. Ray's autoscaler imports this."""

import uuid
from typing import Any
from unittest.mock import patch

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    """Gives each node a folder of its own for jobs' files. Ray's would share one, where a node that arrives deletes
    the copy that a job is reading, to unpack it again."""

    def _create_node_with_resources_and_labels(self, *arguments: Any) -> None:
        folder = f"runtime_resources_{uuid.uuid4().hex[:8]}"
        with self.lock, patch("ray._private.ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME", folder):
            super()._create_node_with_resources_and_labels(*arguments)
