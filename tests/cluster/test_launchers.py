from pathlib import Path

import pytest
import ray
import yaml

CLUSTER = Path(__file__).parents[2] / "cluster"


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_files_pass_rays_validator_and_keep_its_unsafe_defaults_out(cloud):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((CLUSTER / f"{cloud}.yaml").read_text()))
    validate_config(config)
    assert "0.0.0.0" not in str(config)
    assert "ray-wheels" not in str(config)
    assert "--env RAY_AUTH_MODE=token" in config["docker"]["run_options"]
    types = config["available_node_types"]
    assert (set(types), types["head"]["resources"]["CPU"], types["gpu"]["min_workers"]) == (
        {"head", "cpu", "gpu"},
        0,
        0,
    )


def test_the_image_and_kuberay_use_the_tested_ray():
    assert yaml.safe_load((CLUSTER / "kuberay.yaml").read_text())["spec"]["rayClusterSpec"]["rayVersion"].startswith(
        ray.__version__[:4]
    )
    assert f"FROM rayproject/ray:{ray.__version__[:4]}" in (CLUSTER / "Dockerfile").read_text()
