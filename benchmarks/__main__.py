"""Print each benchmark's figures beside their baselines."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import torch

from rayjobs.display import table

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in HERE.glob("[a-z]*.py") if "\ndef rows(" in path.read_text())
FOR_GPU = ["gpt", "compiling", "lm", "multitask", "translation", "chaincoder", "limu", "dialogue", "decoding"]


def show(name: str) -> None:
    rows = list(importlib.import_module(f"benchmarks.{name}").rows())
    lines = [(name, "rayjobs", "baseline", "gain", "against", "of matmul peak" * any(row.peak for row in rows))]
    for row in rows:
        compared = (f"{row.baseline:,.2f}", f"{row.ratio:.2f}x", row.against) if row.ratio else ("", "", "")
        share = f"{row.flops / row.peak:.0%} of {row.peak / 1e9:,.0f} GFLOP/s" if row.peak else ""
        lines.append((row.name, f"{row.ours:,.2f} {row.unit}", *compared, share))
    print(table(lines), end="\n\n", flush=True)


def cuda_tests() -> list[str]:
    """Only their own files are collected, since others import Ray."""
    files = [str(file) for file in sorted(HERE.parent.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text()]
    return ["pytest", "-q", "-m", "cuda", *files]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}; by default, all")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="by default, one for each core")
    parser.add_argument("--gpu", action="store_true", help="the CUDA tests, steps and decoding, which need no Ray")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark called {unknown.pop()}")
    if arguments.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device, and torch finds none")
    if len(arguments.names) == 1 and not arguments.gpu:
        torch.set_num_threads(arguments.threads)
        show(arguments.names[0])
        return
    # A process each, so that none inherits another's memory, caches or failure.
    commands = {"the CUDA tests": cuda_tests()} if arguments.gpu else {}
    for name in arguments.names or (FOR_GPU if arguments.gpu else NAMES):
        commands[name] = ["benchmarks", name, f"--threads={arguments.threads}"]
    print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, ", end="")
    print(f"torch {torch.__version__}, threads: {arguments.threads}\n", flush=True)
    if failed := [name for name, each in commands.items() if subprocess.call([sys.executable, "-m", *each])]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
