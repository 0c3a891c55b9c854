from sca.workflow.jobs import train_run
from sca.workflow.runner import run_job

run_job(snakemake, train_run)
