"""`sca init`: a small project that uses the packaged workflow."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

from sca.settings.errors import ScaError
from sca.settings.files import PROJECT, path_exists
lazy from sca.settings.config import parse_config
lazy from sca.settings.layers import merge_with_defaults
lazy from sca.tasks.generic.data import load_examples
lazy from sca.workflow.devices import list_gpus

SNAKEFILE = """\
from sca.settings.files import PROJECT


include: PROJECT / "Snakefile"


rule reports:
    default_target: True
    input:
        graph.default_targets,
"""
GITIGNORE = "/results/\n/.store/\n/.snakemake/\n"
CONFIG_HEADER = """\
# These settings override sca's own config.yaml, which has every default and the published experiments.
# `python -c "import sca.settings.files as f; print(f.PROJECT / 'config.yaml')"` prints its path.
"""
COLOUR_CONFIG = """\
# scale: fast # smoke | quick | fast | paper

experiments:
  mine: # snakemake --cores 4 results/mine/report.html
    seeds: [1, 2, 3]
    conditions:
      control: {anchor: null}
      capped: {anchor: {pull: {cap: 0.9}}}
"""
TEXT_CONFIG = """\
device: {device} # cpu | cuda

experiments:
  mine: # snakemake --cores 4 results/mine/report.html
    title: {title}
    seeds: [1, 2, 3]
    recipe:
      task: {task}
      model: {model}
      labels: {labels} # the share of the concept's training texts that the anchor is told of
    conditions:
      control: {{anchor: null}}
      withheld: {{anchor: null, task: {{withhold: {concept}}}}}
      anchored: {{}}
      # leace: {{anchor: null, removal: leace}}
"""
TEXT_OPTIONS = ("concept", "model", "text_column", "group_column")
MIN_LABEL_FRACTION = 0.02
MIN_LABEL_COUNT = 50  # each batch has a labelled text, so a model would memorise fewer


def _format_yaml(value: object) -> str:
    """Return `value` in YAML's flow style. Text is quoted, so that it stays text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_format_yaml(item)}" for name, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _get_relative_path(path: Path | str, directory: Path) -> str:
    return str(Path(path).expanduser().resolve().relative_to(directory.resolve(), walk_up=True))


def _create_text_config(arguments: Namespace) -> str:
    """Return the config of a text experiment, after checking its file, its concept and its model's name."""
    if not arguments.concept:
        raise ScaError("--data-file needs --concept: the group of texts to anchor and remove.")
    task = {"name": "text", "data_file": str(arguments.data_file), "concept": arguments.concept}
    task |= {name: column for name in ("text_column", "group_column") if (column := getattr(arguments, name))}
    model = {"pretrained": arguments.model, "lora": {"r": 8}} if arguments.model else {}
    experiment = {"recipe": {"task": task, "model": model}, "conditions": {"anchored": {}}}
    try:
        config = parse_config(merge_with_defaults([{"experiments": {"mine": experiment}}]))
        recipe = config.get_experiment("mine").recipe
    except ScaError as error:
        raise ScaError(str(error).removeprefix("experiments.mine.recipe.")) from None
    examples = load_examples(recipe.task)
    concept_count = ((examples["group"] == arguments.concept) & (examples["split"] == "training")).sum()
    label_fraction = min(1, max(MIN_LABEL_FRACTION, round(MIN_LABEL_COUNT / int(concept_count), 2)))

    task["data_file"] = _get_relative_path(arguments.data_file, arguments.directory)
    if arguments.model and not recipe.model.commit:
        model["pretrained"] = _get_relative_path(arguments.model, arguments.directory)
    values = {"task": task, "model": model, "labels": label_fraction, "concept": arguments.concept}
    values["title"] = f"Anchor {arguments.concept}, then remove it"
    formatted = {name: _format_yaml(value) for name, value in values.items()}
    return TEXT_CONFIG.format(device="cuda" if list_gpus() else "cpu", **formatted)


def run_command(arguments: Namespace) -> None:
    directory = arguments.directory
    names = ("Snakefile", "config.yaml", ".gitignore", "profiles")
    if existing_names := [name for name in names if path_exists(directory / name)]:
        raise ScaError(f"{directory} already has {', '.join(existing_names)}; nothing was written.")
    text_options = [name for name in TEXT_OPTIONS if getattr(arguments, name) is not None]
    if text_options and not arguments.data_file:
        raise ScaError(f"--{text_options[0].replace('_', '-')} needs --data-file.")
    config = _create_text_config(arguments) if arguments.data_file else COLOUR_CONFIG
    shutil.copytree(PROJECT / "profiles", directory / "profiles")
    for name, text in {"Snakefile": SNAKEFILE, "config.yaml": CONFIG_HEADER + config, ".gitignore": GITIGNORE}.items():
        (directory / name).write_text(text, encoding="utf-8")
    experiment = "mine" if arguments.data_file else "demo"
    print(f"Wrote a project to {directory}. There, try: snakemake --cores 4 results/{experiment}/report.html")
