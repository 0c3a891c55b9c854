from sca.workflow.jobs import measure_run
from sca.workflow.runner import run_job

run_job(snakemake, measure_run, snakemake.wildcards.name)
