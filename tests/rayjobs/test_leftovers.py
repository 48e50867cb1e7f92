"""What a command leaves on the disk, and what of that would travel with a job."""

import shutil
import zipfile
from pathlib import Path

import rayjobs
from rayjobs import checkpoints, runs
from tests.support import TOY, numbered, train, write_config, write_lines


def test_a_sweep_from_two_folders_reads_the_same_data_and_copies_no_checkpoint(ray_cluster, tmp_path, monkeypatch):
    import ray

    project, temporary = tmp_path / "project", tmp_path / "temporary"
    write_lines(project / "data/a.txt", numbered(50))
    write_lines(tmp_path / "data/a.txt", numbered(7))  # what the current folder would give
    shutil.copy(TOY, project / "mine.py")
    config = {
        "task": "mine.py:Toy",
        "sources": {"a": {"train": "data/a.txt", "holdout": 5}},
        "train": {"steps": 3, "eval_every": 3, "save_every": 1, "keep": 1},
        "search": {"scheduler": "none", "concurrency": 1, "space": {"optimizer.lr": {"uniform": [0.01, 1]}}},
    }
    write_config(project / "sweep.yaml", config)
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    for folder, prefix, trials in ((project, "", 10), (tmp_path, "project/", 20)):
        monkeypatch.chdir(folder)
        rayjobs.tune(f"{prefix}sweep.yaml", [f"search.trials={trials}"], out=f"{prefix}out")
    trials = list(map(str, project.glob("out/trials/*")))
    assert [runs.read_summary(each)["sources"]["a"]["records"] for each in trials] == [45] * 20
    assert [checkpoints.folders(each) for each in trials] == [[3]] * 20
    elsewhere = [*temporary.rglob("*"), *Path(ray.get_runtime_context().get_temp_dir()).rglob("*")]
    assert not [file for file in elsewhere if file.suffix == ".safetensors" or file.name.startswith("checkpoint_")]


def test_old_runs_and_the_cache_stay_out_of_a_jobs_upload(starter, tmp_path):
    from ray._private.runtime_env.packaging import create_package

    project = shutil.copytree(starter("lm"), tmp_path / "project", ignore=shutil.ignore_patterns(".rayjobs"))
    own = {str(file.relative_to(project)) for file in project.rglob("*") if file.is_file()}
    train(project / "train.yaml", project / "runs/old", {"train.steps": 0})
    assert list(project.glob(".rayjobs/*/*.arrow")) and list(project.glob("runs/old/checkpoints/*"))
    create_package(str(project), tmp_path / "upload.zip", include_gitignore=True)
    with zipfile.ZipFile(tmp_path / "upload.zip") as upload:
        assert {name for name in upload.namelist() if not name.endswith("/")} - {".gitignore"} == own - {".gitignore"}
