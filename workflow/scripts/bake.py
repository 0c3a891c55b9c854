from sca.workflow.jobs import bake_model
from sca.workflow.runner import run_job

run_job(snakemake, bake_model)
