"""The arguments of `sca`. Each command is `run_command` in the module with its name."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from sca import DISTRIBUTION
lazy from sca.settings.errors import ScaError


def _parse_config_path(text: str) -> Path:
    """Return `text` as a path. Reject KEY=VALUE, since argparse reads `--config` as a prefix of `--configfile`."""
    if "=" in text and not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} is not a file, and sca has no --config. Put that setting in a file.")
    return Path(text)


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sca", description="Sparse Concept Anchoring. Snakemake makes the reports.")
    parser.add_argument("--version", action="version", version=f"sca {version(DISTRIBUTION)}")
    commands = parser.add_subparsers(dest="command", required=True)
    config_parser = argparse.ArgumentParser(add_help=False)
    config_parser.add_argument(
        "--configfile", type=_parse_config_path, nargs="+", action="extend", default=[], help="as for Snakemake"
    )

    init = commands.add_parser("init", help="write a new project")
    init.add_argument("directory", type=Path)
    init.add_argument("--data-file", type=Path, help="a CSV, JSONL or Parquet file with a text and a group in each row")
    init.add_argument("--concept", help="the group of those texts to anchor and remove")
    init.add_argument(
        "--model", help="a hub name or a directory, to fine-tune with LoRA; by default, a new small Llama"
    )
    init.add_argument("--text-column", help="by default, `text`")
    init.add_argument("--group-column", help="by default, `group`")

    bounds = commands.add_parser(
        "bounds", parents=[config_parser], help="the best and worst scores on a task, with no training"
    )
    bounds.add_argument("experiment", nargs="?", help="whose task to describe; by default, that of the config's recipe")
    bounds.add_argument("--condition", help="of the experiment, if it has a task of its own")
    bounds.add_argument("--scale")
    bounds.add_argument("--ops", help="comma-separated names, or `all`")
    bounds.add_argument("--examples", type=int)
    bounds.add_argument("--op-noise", type=float)
    bounds.add_argument("--cube-noise", type=float)
    bounds.add_argument("--levels", type=int)
    bounds.add_argument("--contexts", type=int, default=200_000)
    bounds.add_argument("--json", action="store_true")

    ask = commands.add_parser(
        "ask", parents=[config_parser], help="a model's answers to one context, beside the ideal predictor's"
    )
    ask.add_argument("checkpoint", type=Path)
    ask.add_argument("context", help='such as "#f00 ? #0ff = #fff, #ff0 ? #f00 ="')
    ask.add_argument("--edit", help="the name of one of the experiment's edits")
    ask.add_argument("--experiment", help="that declares --edit; by default, the one in the checkpoint's path")
    ask.add_argument("--dose", type=float, help="of --edit, or else of a removal at every slice and token")
    ask.add_argument("--top", type=_parse_positive_integer, default=5, help="number of answers to show")

    targets = commands.add_parser("targets", parents=[config_parser], help="list an experiment's tables and figures")
    targets.add_argument("experiment")
    targets.add_argument("--scale")
    targets.add_argument("--format", choices=["svg", "png", "pdf", "webp"], default="svg", help="of the figures")

    export = commands.add_parser("export", parents=[config_parser], help="bundle an experiment and its stored runs")
    export.add_argument("experiment")
    export.add_argument("bundle", type=Path, help="the .tar.gz file to write")
    export.add_argument("--scale")
    export.add_argument("--runs-only", action="store_true", help="leave out the measurements, which are far larger")

    import_parser = commands.add_parser("import", help="verify a bundle, and unpack it as a new project")
    import_parser.add_argument("bundle", type=Path)
    import_parser.add_argument("directory", type=Path)

    status = commands.add_parser("status", parents=[config_parser], help="which runs are stored and which are pending")
    status.add_argument("experiments", nargs="*")
    status.add_argument("--scale")
    status.add_argument("--cores", type=_parse_positive_integer, help="to estimate the time for; by default, all")

    doctor = commands.add_parser(
        "doctor", parents=[config_parser], help="check this machine, and time each scale on it"
    )
    doctor.add_argument("--device", choices=["cpu", "cuda"], help="by default, the CPU and any GPU that PyTorch sees")

    for name, summary in (
        ("store", "list the store"),
        ("results", "list what results/ holds of conditions that are gone"),
    ):
        subparser = commands.add_parser(name, parents=[config_parser], help=f"{summary}, or prune it")
        subparser.add_argument("action", nargs="?", choices=["list", "prune"], default="list")
        subparser.add_argument("--yes", action="store_true", help="prune without confirmation")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`. `ScaError` and `OSError` exit with a message instead of a traceback."""
    parser = _create_parser()
    arguments = parser.parse_args(argv)
    if getattr(arguments, "action", None) == "list" and arguments.yes:
        parser.error(f"--yes applies only to `sca {arguments.command} prune`")
    try:
        import_module(f"sca.cli.{arguments.command}").run_command(arguments)
    except (ScaError, OSError) as error:
        sys.exit(f"Error: {error}")
