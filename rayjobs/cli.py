"""The command line. Each command imports what it needs, so that help and config errors are quick."""

import gc
import json
import os
import shlex
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rayjobs.errors import RunFailed, Stopped, UserError, users_frames, users_traceback
from rayjobs.redaction import printable

app = typer.Typer(
    help="Train and tune PyTorch models on Ray.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, sweep, checkpoint or export: a folder or a bucket URI.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as optimizer.lr=1e-3.")
]
Out = Annotated[
    str | None, typer.Option(metavar="DIR", help="A folder or bucket URI. By default, runs/ and the config's name.")
]
InProcess = Annotated[bool, typer.Option("--in-process", help="Use this process alone, with no Ray.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Which = Annotated[str, typer.Option(metavar="best|last|STEP", help="The weights to use.")]
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}
"""What JSON leaves as it is, and a terminal or a reader of lines would act on."""


class Split(StrEnum):
    valid = "valid"
    test = "test"


@app.command()
def init(workload: str, folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a starter project: train.yaml, sweep.yaml and demo data."""
    from rayjobs.workloads import write_starter

    write_starter(workload, folder)
    print(f"Wrote {folder}. Next: cd {shlex.quote(str(folder))} && rayjobs train train.yaml", file=sys.stderr)


@app.command()
def check(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate a config, and show its records, counts, mix and curriculum."""
    from rayjobs.config.loading import load_config

    loaded = load_config(config, overrides or [])
    from rayjobs.preview import as_text, preview

    found = preview(loaded)
    print(printable(json.dumps(found) if as_json else as_text(found)))


@app.command()
def prepare(config: ConfigFile, overrides: Overrides = None, out: Out = None, in_process: InProcess = False) -> None:
    """Read and encode the data into the cache. train and tune do this when needed."""
    from rayjobs.training import prepare

    prepare(config, overrides or [], out=out, in_process=in_process)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    out: Out = None,
    in_process: InProcess = False,
    fork: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on from this run or checkpoint, in a new --out.")
    ] = None,
    best_of: Annotated[str | None, typer.Option(metavar="SWEEP", help="Use this sweep's winning values.")] = None,
) -> None:
    """Train one model. The same command again resumes."""
    from rayjobs.training import train

    train(config, overrides or [], out=out, in_process=in_process, fork=fork, best_of=best_of)


@app.command()
def tune(config: ConfigFile, overrides: Overrides = None, out: Out = None) -> None:
    """Sweep the config's search space. The same command again resumes."""
    from rayjobs.tuning.sweep import tune

    tune(config, overrides or [], out=out)


@app.command("eval")
def evaluate(run: Run, overrides: Overrides = None, split: Split = Split.valid, checkpoint: Which = "best") -> None:
    """Print a model's metrics as one JSON object."""
    from rayjobs.trained import load

    print(
        json.dumps(
            load(run, overrides or [], checkpoint=checkpoint).evaluate("test" if split is Split.test else "valid")
        )
    )


@app.command()
def predict(
    run: Run,
    file: Annotated[str, typer.Argument(metavar="FILE")],
    overrides: Overrides = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The source that FILE is like. By default, the main one.")
    ] = None,
    checkpoint: Which = "best",
) -> None:
    """Print one JSON line per record, in the file's order."""
    from rayjobs.trained import load

    for result in load(run, overrides or [], checkpoint=checkpoint).predict_file(file, source):
        print(json.dumps(result, ensure_ascii=False).translate(_ESCAPES))


@app.command()
def export(
    run: Run,
    folder: Annotated[str, typer.Argument(metavar="DIR")],
    overrides: Overrides = None,
    checkpoint: Which = "best",
) -> None:
    """Write safetensors, tokeniser and config to a folder that loads without Ray."""
    from rayjobs.trained import load

    model = load(run, overrides or [], checkpoint=checkpoint)
    model.export(folder)
    print(f"Wrote the weights of step {model.step:,} to {folder}.", file=sys.stderr)


@app.command()
def status(run: Run, as_json: AsJson = False) -> None:
    """Show a run's or a sweep's step, time left, best so far, restarts and last error."""
    from rayjobs.status import as_text, status_of

    found = status_of(run)
    print(json.dumps(found) if as_json else as_text(found))


@app.command()
def report(
    run: Run, to: Annotated[str | None, typer.Option(metavar="FILE", help="By default, report.html in RUN.")] = None
) -> None:
    """Write one HTML page that works offline, and print its path."""
    from rayjobs.report.page import write_report

    print(write_report(run, to))


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # JSON is UTF-8 in every locale
    try:
        app(prog_name="rayjobs")
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        plain = isinstance(error, OSError) and not users_frames(error)
        print(printable(f"error: {error}" if plain else users_traceback(error)), file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # or Python spends half a second of its exit searching torch's objects for garbage
