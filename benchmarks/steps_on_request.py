"""For each line of input, print the seconds per training step: `python steps_on_request.py SCALE STEP_COUNT`.

release.py runs this against several checkouts, so it must use only the documented API.
"""

import contextlib
import io
import sys
import time

import sca

BASELINE_STEP_COUNT = 20


def time_training(scale: str, step_count: int) -> float:
    """Return the seconds that `sca.train` takes for `step_count` steps at `scale`, on a small corpus."""
    training = {"steps": step_count, "records": 1, "coarse": None}
    recipe = sca.recipe(scale, task={"contexts": 2000, "probe": 8}, training=training)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):  # discards the progress lines
        sca.train(recipe, seed=1)
    return time.perf_counter() - start


if __name__ == "__main__":
    scale, step_count = sys.argv[1], int(sys.argv[2])
    time_training(scale, BASELINE_STEP_COUNT)  # imports modules and compiles kernels
    for _ in sys.stdin:
        # The difference between two runs excludes their set-up and evaluation.
        seconds = time_training(scale, BASELINE_STEP_COUNT + step_count) - time_training(scale, BASELINE_STEP_COUNT)
        print(seconds / step_count, flush=True)
