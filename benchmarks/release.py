"""Compare this checkout with an earlier commit. Measurements alternate, since the machine's speed drifts.

python benchmarks/release.py [--commit COMMIT] [--directory DIRECTORY] [steps] [cores] [run] [smoke] [calls]

`sample` takes 15 minutes, and `report` and `science` hours, so they run only if they are named.
`science` resumes in DIRECTORY.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
from scipy.stats import ttest_rel

ROOT = Path(__file__).parents[1]
DEFAULT_COMMIT = "9d22f7e"  # the kernels and workflow of 0.3.0, on Python 3.15
ROUND_COUNT = 12
STEP_COUNTS = {"quick": 300, "fast": 200, "paper": 50}  # per round, or about 3 seconds
HINGE = {"anchor": {"pull": {"cap": 0.8}}}
EXPERIMENTS = {
    "science": {
        "seeds": "2001..2016",
        "recipe": {"labels": 0.02},
        "conditions": {"control": {"anchor": None}, "hinge": HINGE},
    },
    "sample": {
        "seeds": "2001..2003",
        "recipe": {"labels": 0.02},
        "conditions": {"control": {"anchor": None, "seeds": [2001]}, "hinge": HINGE},
    },
}
SCIENCE_COLUMNS = {"control": "skill", "hinge": "removal_raw"}
ONE_CORE = {"LOKY_MAX_CPU_COUNT": "1"}  # joblib's limit, which sca respects
CHECKPOINT = str(ROOT / "tests/trained/hinge.safetensors")  # of the `fast` recipe
COMMAND_PROGRAM = "import sys; from sca.cli.main import main; sys.argv[1:] = {}; main()"
API_PROGRAMS = {  # each is timed in a new process, with its imports
    "sca status": COMMAND_PROGRAM.format(["status", "ex2.2.22"]),
    "sca ask": COMMAND_PROGRAM.format(["ask", CHECKPOINT, "#f00 ? #0ff = #fff, #ff0 ? #f00 ="]),
    "sca.load": f"import sca; sca.load({CHECKPOINT!r})",
    "sca.train at smoke": "import sca; sca.train(sca.recipe('smoke'), seed=1)",
    "score on 70 contexts": f"import sca; model = sca.load({CHECKPOINT!r}); model.score(sca.sample(model.task, 70))",
    "score on the holdout": f"import sca; sca.load({CHECKPOINT!r}).score()",
}
# Trains one run, at the scale given as an argument or else at the default one.
TRAINING_PROGRAM = """
import resource, sys, time, sca
start = time.perf_counter()
sca.train(sca.recipe(*sys.argv[1:]), seed=1)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


def start_python(checkout: Path, *arguments: object, directory: str, **variables: str) -> subprocess.Popen:
    """Start a Python process in `directory` that imports sca from `checkout`, with extra environment `variables`."""
    env = os.environ | {"PYTHONPATH": str(checkout / "src"), **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=directory, env=env, text=True, **pipes)


def compare_step_times(name: str, scale: str, setups: list[tuple[Path, dict[str, str]]], directory: str) -> None:
    """Print the median step time at `scale` of two `setups`, each a checkout and its environment variables."""
    arguments = [ROOT / "benchmarks/steps_on_request.py", scale, STEP_COUNTS[scale]]
    processes = [start_python(checkout, *arguments, directory=directory, **variables) for checkout, variables in setups]
    rounds = []
    for _ in range(ROUND_COUNT + 1):
        times = []
        for process in processes:
            print(file=process.stdin, flush=True)
            times.append(float(process.stdout.readline()))
        rounds.append(times)
    for process in processes:
        process.communicate()
    rounds = rounds[1:]  # the first overlaps the other process's start-up
    before, after = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(first / second for first, second in rounds)
    print(f"{name}: {before:.1f} ms, then {after:.1f} ms ({ratio:.2f}x)", flush=True)


def benchmark_steps(baseline: Path, directory: str) -> None:
    setups = [(baseline, ONE_CORE), (ROOT, ONE_CORE)]
    for scale in STEP_COUNTS:
        compare_step_times(f"a {scale} step, baseline and current", scale, setups, directory)


def benchmark_cores(_baseline: Path, directory: str) -> None:
    setups = [(ROOT, ONE_CORE), (ROOT, {"LOKY_MAX_CPU_COUNT": "2"})]
    for scale in ("paper", "fast"):
        compare_step_times(f"a {scale} step, on one core and on two", scale, setups, directory)


def benchmark_run(baseline: Path, directory: str) -> None:
    """Train a run at each checkout's default scale, concurrently, on one core each."""
    checkouts = {"baseline": baseline, "current": ROOT}
    for checkout in checkouts.values():  # compiles the kernels
        start_python(checkout, "-c", TRAINING_PROGRAM, "smoke", directory=directory).communicate()
    processes = {
        name: start_python(checkout, "-c", TRAINING_PROGRAM, directory=directory, **ONE_CORE)
        for name, checkout in checkouts.items()
    }
    times = {}
    for name, process in processes.items():
        last_line = process.communicate()[0].splitlines()[-1]
        times[name], gigabytes = map(float, last_line.split())
        ratio = times[name] / times["baseline"]
        print(f"one default run, {name}: {times[name]:.0f} s, {gigabytes:.2f} GB ({ratio:.2f} of the baseline's time)")


def time_python(checkout: Path, directory: Path, *arguments: object, **variables: str) -> float:
    """Return the seconds that `start_python` takes to finish."""
    start = time.perf_counter()
    process = start_python(checkout, *arguments, directory=str(directory), **variables)
    process.communicate()
    assert process.returncode == 0
    return time.perf_counter() - start


def time_call(checkout: Path, directory: Path, target: str, *settings: str, **variables: str) -> float:
    """Return the seconds that Snakemake takes to make `target`, under results/. The default scale is `smoke`."""
    (directory / "experiments.json").write_text(json.dumps({"experiments": EXPERIMENTS}))
    options = ["--snakefile", checkout / "Snakefile", "--profile", checkout / "profiles/default"]
    options += ["--cores", variables.get("LOKY_MAX_CPU_COUNT", 4), "--configfile", "experiments.json"]
    arguments = ["-m", "snakemake", f"results/{target}", *options, "--config", "scale=smoke", *settings]
    return time_python(checkout, directory, *arguments, "--quiet", "all", **variables)


def print_times(name: str, before: float, after: float) -> None:
    print(f"{name}, baseline and current: {before:.1f} s, then {after:.1f} s ({before / after:.2f}x)", flush=True)


def compare_calls(name: str, directories: dict[Path, Path], target: str, *settings: str) -> None:
    """Print the time of one call in the working directory of each of two checkouts."""
    print_times(name, *(time_call(checkout, project, target, *settings) for checkout, project in directories.items()))


def create_projects(baseline: Path, parent: str) -> dict[Path, Path]:
    """Return an empty working directory for each checkout, after compiling its kernels."""
    for checkout in (baseline, ROOT):
        start_python(checkout, "-c", TRAINING_PROGRAM, "smoke", directory=parent).communicate()
    return {checkout: Path(tempfile.mkdtemp(dir=parent)) for checkout in (baseline, ROOT)}


def benchmark_smoke(baseline: Path, directory: str) -> None:
    compare_calls("ex2.2.22 at smoke", create_projects(baseline, directory), "ex2.2.22/report.html")


def benchmark_report(baseline: Path, directory: str) -> None:
    compare_calls("ex2.2.22 at fast", create_projects(baseline, directory), "ex2.2.22/report.html", "scale=fast")


def benchmark_sample(baseline: Path, directory: str) -> None:
    """Make a report of four `fast` runs from an empty store with each checkout, concurrently, on one core each."""
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(time_call, checkout, project, "sample/report.html", "scale=fast", **ONE_CORE)
            for checkout, project in create_projects(baseline, directory).items()
        ]
    before, after = (future.result() for future in futures)
    print(f"a report of four runs, baseline and current: {before:.0f} s and {after:.0f} s ({before / after:.2f}x)")


def benchmark_science(baseline: Path, directory: str) -> None:
    """Compare the control's skill and the hinge's removal. The 95% paired interval of each change must contain 0."""
    settings = "scale=fast", "keep_stored_runs=true"
    tables = []
    for name, checkout in {"baseline": baseline, "current": ROOT}.items():
        project = Path(directory, name)
        project.mkdir(exist_ok=True)
        time_call(checkout, project, "science/tables/runs.csv", *settings)
        tables.append(pd.read_csv(project / "results/science/tables/runs.csv", index_col=["condition", "seed"]))
    for condition, column in SCIENCE_COLUMNS.items():
        before, after = (table.loc[condition, column].sort_index() for table in tables)
        low, high = ttest_rel(after, before).confidence_interval()
        verdict = "within" if before.equals(after) or low <= 0 <= high else "outside"
        print(
            f"{condition} {column}: {before.mean():.3f} (sd {before.std():.3f}), then {after.mean():.3f} "
            f"(sd {after.std():.3f}); the change is {low:+.3f} to {high:+.3f}, {verdict} seed noise"
        )


def benchmark_calls(baseline: Path, directory: str) -> None:
    """Time the calls that a user waits for between runs, on `demo`."""
    directories = create_projects(baseline, directory)
    compare_calls("demo at smoke", directories, "demo/report.html")
    for _ in range(3):
        compare_calls("nothing to do", directories, "demo/report.html")
    for size in (10, 11, 12):
        tweak = f"figures={{task-score: {{font_size: {size}}}}}"
        compare_calls("one figure after a tweak", directories, "demo/figures/task-score.svg", tweak)
    for project in directories.values():
        shutil.rmtree(project / "results")
    compare_calls("the report from a full store", directories, "demo/report.html")
    for name, program in API_PROGRAMS.items():
        times = [time_python(checkout, project, "-c", program) for checkout, project in directories.items()]
        print_times(name, *times)
    Path(directory, "Snakefile").write_text("rule all:\n    input: []\n")
    seconds = min(
        time_python(ROOT, Path(directory), "-m", "snakemake", "--cores", 4, "--quiet", "all") for _ in range(3)
    )
    print(f"an empty workflow: {seconds:.1f} s")


def export_commit(commit: str, directory: Path) -> None:
    """Write the files of `commit` to `directory`."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", directory], input=archive, check=True)


BENCHMARKS = {
    "steps": benchmark_steps,
    "cores": benchmark_cores,
    "run": benchmark_run,
    "smoke": benchmark_smoke,
    "calls": benchmark_calls,
}
LONG_BENCHMARKS = {"sample": benchmark_sample, "report": benchmark_report, "science": benchmark_science}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    benchmarks = BENCHMARKS | LONG_BENCHMARKS
    parser.add_argument("names", nargs="*", choices=benchmarks, help="the benchmarks to run")
    parser.add_argument("--commit", default=DEFAULT_COMMIT, help="the baseline")
    parser.add_argument("--directory", type=os.path.abspath, help="an existing working directory, which is kept")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as baseline, tempfile.TemporaryDirectory() as temporary_directory:
        export_commit(arguments.commit, Path(baseline))
        for name in arguments.names or BENCHMARKS:
            benchmarks[name](Path(baseline), arguments.directory or temporary_directory)
