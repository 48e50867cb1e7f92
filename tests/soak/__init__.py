"""The soak: real commands under SIGKILL, full disks and damaged checkpoints. Run it with `python -m tests.soak`."""
