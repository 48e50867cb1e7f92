"""Rewrite the tables of docs/config.md from the config's types:  python docs/write_config_page.py"""

import json
from pathlib import Path

from pydantic import BaseModel

from rayjobs.config import schema, search, tracking
from rayjobs.data import curves, sources, vocabulary
from rayjobs.models.lm import settings as lm

PAGE = Path(__file__).with_name("config.md")
START = "## Keys\n"
SECTIONS: dict[str, type[BaseModel]] = {
    "Top level": schema.Config,
    "`sources.NAME`": sources.Source,
    "`batch`": sources.Batch,
    "`data`": schema.Data,
    "A curve with `shape: triangle`": curves.Triangle,
    "A curve with `shape: linear`": curves.Linear,
    "A curve with `shape: stages`": curves.Stages,
    "`optimizer`": schema.Optimizer,
    "`schedule`": schema.Schedule,
    "`train`": schema.Train,
    "`init_from`": schema.InitFrom,
    "An entry of `changes`": schema.Change,
    "`resources`": schema.Resources,
    "`tracking`": tracking.Tracking,
    "`search`": search.Search,
    "`search.space.KEY`": search.Range,
    "`task` for `lm`": lm.Settings,
    "`task.vocab`": vocabulary.VocabSettings,
}


def page() -> str:
    lines = [PAGE.read_text().partition(START)[0] + START]
    for title, section in SECTIONS.items():
        section.model_rebuild()
        lines += [f"### {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            if field.description and not field.exclude:
                unset = field.default is None or field.default_factory
                default = "required" if field.is_required() else "" if unset else f"`{json.dumps(field.default)}`"
                lines.append(f"| `{name}` | {default.replace(chr(34), '')} | {' '.join(field.description.split())} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
