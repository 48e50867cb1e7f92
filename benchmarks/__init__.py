"""Every published figure, each beside its baseline. Run `python -m benchmarks --help`."""
