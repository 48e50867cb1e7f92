"""Simulated recordings of ten people who sit, stand, walk and run with a phone at the waist."""

from pathlib import Path

import numpy as np

from rayjobs.models.limu.settings import CHANNELS

ACTIVITIES = {"sit": (0.9, 0.0, 0.0), "stand": (0.1, 0.0, 0.0), "walk": (0.1, 1.8, 2.5), "run": (0.2, 2.8, 7.0)}
"""The phone's tilt in radians, steps a second, and their strength in m/s2."""


def _recording(rng: np.random.Generator, activities: list[str], seconds: int, rate: int) -> list[str]:
    """One person's lines of time and readings, for each activity in turn."""
    lean, pace, vigour = rng.normal(0, 0.1), *rng.uniform(0.85, 1.15, 2)
    lines = []
    for index, name in enumerate(activities):
        tilt, cadence, strength = ACTIVITIES[name]
        times = index * seconds + np.arange(seconds * rate) / rate
        phases = 2 * np.pi * cadence * pace * times[:, None] * [1, 0.5, 1, 0.5, 1, 0.5] + np.arange(6)
        readings = strength * vigour * np.sin(phases) * [1, 0.4, 0.5, 0.15, 0.2, 0.1]
        readings[:, :2] += 9.81 * np.array([np.cos(tilt + lean), np.sin(tilt + lean)])
        readings += rng.normal(0, [0.2] * 3 + [0.03] * 3, readings.shape)
        lines += [",".join(f"{value:.3f}" for value in row) for row in np.column_stack([times, readings])]
    return lines


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    header = ",".join(["time", *CHANNELS[:6]])
    (folder / "recordings").mkdir()
    for person in range(1, 11):
        activities = rng.permutation(list(ACTIVITIES)).tolist()
        lines = _recording(rng, activities, seconds=12, rate=50)
        labels = np.repeat(activities, len(lines) // len(activities))
        body = "".join(f"{line},{label},{person}\n" for line, label in zip(lines, labels, strict=True))
        (folder / f"recordings/person-{person}.csv").write_text(f"{header},activity,person\n{body}")
    lines = _recording(rng, ["sit", "walk", "run", "stand"], seconds=6, rate=100)
    (folder / "predict.csv").write_text("\n".join([header, *lines, ""]))
