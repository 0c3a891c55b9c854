from sca.workflow.jobs import build_figure
from sca.workflow.runner import run_job

run_job(snakemake, build_figure)
