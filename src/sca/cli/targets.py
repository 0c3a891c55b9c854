"""`sca targets`: an experiment's report, tables and figures, as paths to give to Snakemake."""

from argparse import Namespace

from sca.cache import layout, registry
from sca.settings.config import load_config
from sca.workflow.job_keys import Project


def run_command(arguments: Namespace) -> None:
    config = load_config(*arguments.configfile)
    experiment = Project(config.copy_at_scale(arguments.scale or config.scale))[arguments.experiment].experiment
    print(layout.get_path("report", experiment=experiment.name))
    print(layout.get_path("methods", experiment=experiment.name))
    for kind in ("table", "figure"):
        for name, component in sorted(registry.list_components(kind, experiment.task.name).items()):
            if not registry.get_exclusion_reason(experiment, component):
                print(layout.get_path(kind, experiment=experiment.name, name=name, format=arguments.format))
