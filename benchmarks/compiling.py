"""Whether `train.compile` pays: the `gpt` benchmark's step with it and without."""

import tempfile
import time
from pathlib import Path

from benchmarks.gpt import chosen_size, gpt_config
from benchmarks.harness import Row, engine_for, race, run_steps

STEPS = 3


def rows() -> list[Row]:
    size = chosen_size()
    with tempfile.TemporaryDirectory() as folder:
        config = gpt_config(Path(folder), size)
        with (
            engine_for(config, {"train.compile": False}) as eager,
            engine_for(config, {"train.compile": True}) as built,
        ):
            start = time.perf_counter()
            run_steps(built, 1)
            first = time.perf_counter() - start
            seconds = race(lambda: run_steps(built, STEPS), lambda: run_steps(eager, STEPS))
    rates = (STEPS * size.batch * size.window / each for each in seconds)
    return [Row(f"compiled training, {size.name}", "tokens/s", *rates, "uncompiled"), Row("its first step", "s", first)]
