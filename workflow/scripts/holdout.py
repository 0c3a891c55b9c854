from sca.workflow.jobs import build_holdout
from sca.workflow.runner import run_job

run_job(snakemake, build_holdout, "holdout")
