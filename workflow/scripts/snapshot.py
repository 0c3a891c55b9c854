from sca.workflow.jobs import copy_snapshot
from sca.workflow.runner import run_job

run_job(snakemake, copy_snapshot)
