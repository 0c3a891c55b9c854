"""What a call of Snakemake shares with its jobs, in a directory that every machine of a cluster can read."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

PLAN_VARIABLE = "SCA_PLAN"  # the path of the plan, in the environment of each job
CALLS_DIRECTORY = Path("results/.calls")
FLAG_DIRECTORY = Path(".snakemake/sca")
STACKS_DIRECTORY = Path("results/.stacks")


@dataclass(frozen=True)
class Plan:
    """The defaults are for a job that has no call, or whose executor does not pass the environment on."""

    directory: str = ""  # absolute; removed when the call ends
    command: str = ""  # as it was typed, for the report
    core_count: int = 1  # that the jobs on one machine share
    has_console: bool = False  # whether the call prints the errors of its jobs
    is_brief: bool = False  # whether jobs write only warnings to the console
    force_all: bool = False
    forced: list[str] = field(default_factory=list)  # the rules and paths that the user forced

    def save(self) -> None:
        """Write the plan to its directory, and name it in the environment that jobs inherit."""
        path = Path(self.directory, "plan.json")
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")
        os.environ[PLAN_VARIABLE] = str(path)

    def is_forced(self, *names: str | Path) -> bool:
        """Return whether the user forced a job, given the `names` of its rule and its outputs."""
        return self.force_all or any(str(name) in self.forced for name in names)

    def get_progress_path(self, key: object) -> Path:
        """Return the file in which the run with this key reports the fraction of its steps that is complete."""
        return Path(self.directory, f"{key}.progress")

    def get_stack_path(self, experiment: str, stack: str) -> Path:
        """Return the file that lists the runs of a stack."""
        return Path(self.directory, f"{experiment}-{stack}.stack")


def load_plan() -> Plan:
    """Return the plan of the call that started this job."""
    path = os.getenv(PLAN_VARIABLE)
    return Plan(**json.loads(Path(path).read_bytes())) if path else Plan()
