"""A starter project with its data repeated many times over."""

import json
from pathlib import Path

TIMES, TIMES_IF_SCORED = 150, 20


def _questions(text: str, times: int) -> str:
    articles = [
        each for copy in range(times) for each in json.loads(text.replace('"id": "', f'"id": "{copy}-'))["data"]
    ]
    return json.dumps({"version": "v2.0", "data": articles})


def _recording(text: str, times: int) -> str:
    """The first column is the time, which runs on."""
    header, *lines = text.splitlines()
    pace = float(lines[1].partition(",")[0])
    readings = [line.partition(",")[2] for line in lines] * times
    return "\n".join([header, *(f"{row * pace:.3f},{each}" for row, each in enumerate(readings))]) + "\n"


def _table(text: str, times: int) -> str:
    header, _, body = text.partition("\n")
    return f"{header}\n{_lines(body, times)}"


def _lines(text: str, times: int) -> str:
    return (text.rstrip("\n") + "\n") * times


_BY_SUFFIX = {".json": _questions, ".csv": _recording, ".tsv": _table}


def enlarge(project: Path) -> None:
    for file in [*project.glob("[!.]*/*.*"), *project.glob("predict.*")]:
        times = TIMES_IF_SCORED if "valid" in file.name or "test" in file.name else TIMES
        file.write_text(_BY_SUFFIX.get(file.suffix, _lines)(file.read_text(), times))
