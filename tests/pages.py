"""The code and the commands in the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_files(page, folder):
    """Save each block whose first line is a comment that names a file."""
    for block in blocks(page, "(?:python|yaml)"):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            (folder / named[1]).write_text(block)


def commands(page):
    return [shlex.split(line) for block in blocks(page, "sh") for line in block.splitlines()]
