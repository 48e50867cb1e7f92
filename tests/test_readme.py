import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_the_tests_that_the_readme_names_exist():
    listed = re.findall(r"`([\w/]+\.py)`: ([^;|]+)", (TESTS / "README.md").read_text())
    named = [(file, name) for file, names in listed for name in re.findall(r"`(\w+)`", names)]
    assert len(named) > 60
    assert [each for each in named if not re.search(rf"def test_\w*{each[1]}", (TESTS / each[0]).read_text())] == []
