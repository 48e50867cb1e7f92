import random
import re
from pathlib import Path

import pytest

from docs import write_config_page
from rayjobs.config.loading import load_config
from tests.support import train, write_lines

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_config_reference_is_current():
    assert write_config_page.PAGE.read_text() == write_config_page.page(), "run python docs/write_config_page.py"


def test_the_example_configs_are_valid(tmp_path):
    (tmp_path / "train.yaml").write_text(blocks("config.md", "yaml")[0])
    (tmp_path / "sweep.yaml").write_text(blocks("sweeps.md", "yaml")[0])
    assert load_config(tmp_path / "sweep.yaml").search.trials == 32


def test_the_example_task_learns(tmp_path):
    (tmp_path / "my_task.py").write_text(blocks("tasks.md", "python")[0])
    (tmp_path / "train.yaml").write_text(blocks("tasks.md", "yaml")[0])
    rng = random.Random(0)
    write_lines(tmp_path / "numbers.txt", [" ".join(f"{rng.gauss(0, 1):.2f}" for _ in range(4)) for _ in range(500)])
    assert train(tmp_path / "train.yaml", tmp_path / "run")["best"]["value"] > 0.9


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
