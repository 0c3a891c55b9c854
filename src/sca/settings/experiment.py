"""An experiment with every override resolved, and its conditions."""

from collections.abc import Collection
from typing import Any

from sca.settings.benchmark import BenchmarkConfig, ErasureConfig, TuningConfig
from sca.settings.components import DISTILL
from sca.settings.edits import MAIN_EDIT
from sca.settings.fields import Settings
from sca.settings.files import shorten_path
from sca.settings.report import FigureConfig, SectionConfig, Thresholds
from sca.tasks.protocol import Task, get_task

# The task's subclasses of `BaseRecipe`, `BaseRun` and `BaseEdit`. Its own code reads their further attributes.
type TaskRecipe = Any
type TaskRun = Any
type TaskEdit = Any


class Parent(Settings):
    """Where a fork starts."""

    condition: str
    step: int | None  # of a snapshot; None is the end of the run


class Condition(Settings):
    """One recipe, and the seeds that it is trained at."""

    name: str
    family: str  # the name it was written under, before any sweep expanded it
    description: str = ""
    recipe: TaskRecipe
    seeds: tuple[int, ...]
    counts: tuple[int, ...]  # its holdout variants, the main one first; for colours, example counts
    swept: dict[str, str]  # dotted setting -> its value here
    changes: dict[str, str]  # the same, for every difference from the experiment's recipe
    task_name: str  # of the directory of its data: `base`, or the first condition with the same `recipe.task`
    control: str | None = None  # the control it is compared with; None if none is scored on the same holdout
    tries: int | None = None  # the number of settings of its method that were tried before these were chosen
    parent: Parent | None = None
    generation: int = 0
    kept_edits: tuple[Any, ...] = ()
    trained_concept: str | None = None  # that of the unanchored condition whose runs it shares, if not its own

    def create_run(self, seed: int) -> TaskRun:
        """Return its run at `seed`."""
        recipe = self.recipe.as_trained
        if self.trained_concept:
            task_config = recipe.task.model_copy(update={"concept": self.trained_concept})
            recipe = recipe.model_copy(update={"task": task_config})
        run_type = get_task(recipe.task.name).run_type
        return run_type.model_construct(recipe=recipe, seed=seed, generation=self.generation, edits=self.kept_edits)

    @property
    def removal(self) -> tuple[str, dict[str, Any]] | None:
        """The name and the written settings of the edit or removal that removes the concept from its runs."""
        choice = self.recipe.removal
        if choice and choice[0] == DISTILL:
            choice = dict(choice[1]).get("teacher")
        name, settings = choice or (MAIN_EDIT, ())
        return (name, dict(settings)) if choice or self.recipe.anchor else None

    @property
    def distillation(self) -> dict[str, Any] | None:
        """The written settings with which a student then learns from the result of `removal`, or None."""
        if not (self.recipe.removal and self.recipe.removal[0] == DISTILL):
            return None
        defaults = {"pseudo_labels": "alignment"} if self.recipe.anchor else {}
        return defaults | {name: value for name, value in self.recipe.removal[1] if name != "teacher"}

    @property
    def label_share(self) -> float | None:
        """The share of labels at which the benchmark ranks it, or None if it is not a method of removal.

        An anchor that names a `removal` without `labels` draws its own labels, on any of the concept's lines.
        """
        recipe = self.recipe
        if set(recipe.task.concepts) <= set(recipe.task.withhold):  # which leaves nothing to label
            return None
        if not recipe.labels and recipe.anchor and recipe.removal and len(recipe.task.concepts) == 1:
            return 1.0
        share: float | None = recipe.labels
        return share

    @property
    def method(self) -> str:
        """Its name without the share of labels, which the conditions of one method of removal differ in."""
        swept = (f"{shorten_path(path, self.swept)} {value}" for path, value in self.swept.items() if path != "labels")
        return ", ".join([self.family, *swept])

    def get_holdout_identity(self, variant: int | None = None) -> tuple[Any, ...]:
        """Return what determines its main holdout, or `variant`. Scores are comparable only where this is equal."""
        variants = (variant,) if variant else self.counts[:1]
        return *self.recipe.holdout_identity, *variants


class Experiment(Settings):
    """Conditions that are measured alike and reported together."""

    name: str
    title: str
    question: str
    scale: str
    recipe: TaskRecipe
    conditions: dict[str, Condition]
    reference: str | None
    compare: tuple[int, ...] | None
    edits: dict[str, TaskEdit]
    erasure: ErasureConfig
    benchmark: BenchmarkConfig
    measurements: dict[str, dict[str, Any]]  # the settings of each measurement, as written
    gates: Thresholds
    sections: tuple[SectionConfig, ...]
    answer: tuple[str, ...]  # the sections that answer `question`; may be empty
    figures: dict[str, FigureConfig]
    published: str | None

    @property
    def task(self) -> Task:
        """The task that all of its conditions train on."""
        return get_task(self.recipe.task.name)

    @property
    def runs(self) -> list[tuple[Condition, int]]:
        """Every condition at each of its seeds."""
        return [(condition, seed) for condition in self.conditions.values() for seed in condition.seeds]

    @property
    def snapshots(self) -> list[tuple[Condition, int, int, str]]:
        """Condition, seed, step and directory of each checkpoint of the runs that keep snapshots, the last included."""
        checkpoints = []
        for condition, seed in self.runs:
            training = condition.recipe.training
            for step in training.snapshot_steps:
                if step != training.total_steps:
                    checkpoints.append((condition, seed, step, f"{seed}/step-{step}"))
            if training.snapshot_steps:
                checkpoints.append((condition, seed, training.total_steps, str(seed)))
        return checkpoints

    @property
    def anchored(self) -> list[str]:
        """The conditions that have a pull and a repulsion."""
        return [name for name, condition in self.conditions.items() if condition.recipe.anchor]

    @property
    def controls(self) -> list[str]:
        """The conditions that others are compared with."""
        return [name for name, condition in self.conditions.items() if condition.control == name]

    @property
    def withheld(self) -> list[str]:
        """The conditions whose training data has no item of the main edit's targets."""
        return [name for name, c in self.conditions.items() if set(self.get_targets(c)) <= set(c.recipe.task.withhold)]

    @property
    def tuned(self) -> list[str]:
        """The conditions whose removal chooses its site and dose on each run, if it has them."""
        names = self.benchmark.tune_removals
        if isinstance(names, bool):
            return list(self.conditions) if names else []
        return self._expand_families(names)

    def get_removal_tuning(self, condition: Condition) -> TuningConfig | None:
        """Return how the removal of `condition` chooses its site and dose, or None if it keeps its own settings."""
        if condition.name not in self.tuned:
            return None
        return TuningConfig(doses=self.erasure.doses, min_removal=self.gates.removal, max_spill=self.gates.spill)

    def get_edits(self, condition: Condition) -> dict[str, TaskEdit]:
        """Return the edits whose targets exist in `condition`."""
        task_config = condition.recipe.task
        return {name: edit for name, edit in self.edits.items() if not edit.find_target_error(task_config)}

    def get_targets(self, condition: Condition, edit: str = MAIN_EDIT) -> tuple[str, ...]:
        """Return the groups that `edit` targets in `condition`; without edits, its first concept."""
        task_config = condition.recipe.task
        return self.edits[edit].get_targets(task_config) if self.edits else task_config.concepts[:1]

    def get_main_concept(self, condition: Condition) -> str:
        """Return the concept of `condition` whose axis is shown where only one is."""
        concepts = condition.recipe.task.concepts
        return next((target for target in self.get_targets(condition) if target in concepts), concepts[0])

    def select_runs(self, groups: Collection[str], part: str = "") -> list[tuple[Condition, int]]:
        """Return the runs of the conditions in any of `groups`, or every run if `groups` is empty.

        The groups `anchored` and `methods` are restricted to the conditions of the section `part`.
        """
        if not groups:
            return self.runs
        members = {
            "anchored": set(self.anchored).intersection(self.list_section_conditions(part)),
            "methods": set(self.list_methods(part)),
            "controls": set(self.controls),
            "withheld": set(self.withheld),
        }
        names = set().union(*(members[group] for group in groups))
        return [(condition, seed) for condition, seed in self.runs if condition.name in names]

    def list_methods(self, part: str | SectionConfig) -> list[str]:
        """Return the conditions of the section `part` that have a `label_share`, and so are methods of removal."""
        return [
            name
            for name in self.list_section_conditions(part)
            if self.conditions[name].label_share and name not in self.controls
        ]

    def count_steps(self, name: str) -> int:
        """Return the training steps behind a run of the condition `name`, with those of its ancestors."""
        condition = self.conditions[name]
        step_count: int = condition.recipe.training.total_steps
        if not (parent := condition.parent):
            return step_count
        parent_steps = self.conditions[parent.condition].recipe.training.total_steps
        return step_count + self.count_steps(parent.condition) - (parent_steps - (parent.step or parent_steps))

    def get_withheld_baselines(self) -> dict[str, str]:
        """Map each condition to another that withholds the concept and has the same holdout, if there is one."""
        withheld = self.withheld
        baselines = {name: self._find_withheld_condition(name, withheld) for name in self.conditions}
        return {name: other for name, other in baselines.items() if other not in (None, name)}

    def _find_withheld_condition(self, name: str, withheld: list[str]) -> Any:
        """Return the first of `withheld` with the holdout of the condition `name`, and if possible its swept values."""
        condition = self.conditions[name]
        identity = condition.get_holdout_identity()
        candidates = [other for other in withheld if self.conditions[other].get_holdout_identity() == identity]
        matching = [other for other in candidates if self.conditions[other].swept.items() <= condition.swept.items()]
        return next(iter(matching + candidates), None)

    def get_withheld_run(self, name: str, seed: int) -> tuple[str, int] | None:
        """Return the withheld run that gives a run its null: at `seed`, or else at that condition's first seed."""
        withheld_name = self._find_withheld_condition(name, self.withheld)
        if not withheld_name:
            return None
        seeds = self.conditions[withheld_name].seeds
        return withheld_name, seed if seed in seeds else seeds[0]

    def is_seed_compared(self, part: str | SectionConfig, seed: int) -> bool:
        """Return whether differences in the section `part` use `seed`. A section's own seeds override `compare`."""
        return not self.compare or bool(self.get_section(part).seeds) or seed in self.compare

    def get_section(self, part: str | SectionConfig) -> SectionConfig:
        """Return the options that `part` is listed with, or the defaults if it is not listed."""
        if isinstance(part, SectionConfig):
            return part
        return next((s for s in self.sections if s.part == part), None) or SectionConfig(part=part)

    def list_section_conditions(self, part: str | SectionConfig) -> list[str]:
        """Return the conditions that the section `part` covers, in the order that it lists them."""
        listed_names = self.get_section(part).conditions
        return self._expand_families(listed_names) if listed_names else list(self.conditions)

    def _expand_families(self, listed_names: Collection[str]) -> list[str]:
        """Return `listed_names` in order, with the name of a swept condition replaced by those of its variants."""
        names = []
        for listed_name in listed_names:
            names += [c.name for c in self.conditions.values() if listed_name in (c.name, c.family)]
        return list(dict.fromkeys(names))
