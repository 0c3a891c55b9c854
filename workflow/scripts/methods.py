from sca.workflow.jobs import build_methods
from sca.workflow.runner import run_job

run_job(snakemake, build_methods)
