from sca.workflow.jobs import build_formatted_table
from sca.workflow.runner import run_job

run_job(snakemake, build_formatted_table)
