"""Print each benchmark's figures beside their baselines."""

import argparse
import importlib
from pathlib import Path

import torch

from rayjobs.display import table

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef rows(" in path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}; by default, all")
    parser.add_argument("--threads", type=int, default=1, help="threads for rayjobs and for the baselines")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark called {unknown.pop()}")
    for name in arguments.names or NAMES:
        torch.set_num_threads(arguments.threads)
        lines = [
            (
                row.name,
                f"{row.ours:,.2f} {row.unit}",
                *((f"{row.baseline:,.2f}", f"{row.ratio:.2f}x", row.against) if row.ratio else ("", "", "")),
            )
            for row in importlib.import_module(f"benchmarks.{name}").rows()
        ]
        print(table([(name, "rayjobs", "baseline", "gain", "against"), *lines]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
