"""Train several runs side by side."""

from sca.workflow.jobs import Job

with Job(snakemake, snakemake.input, snakemake.output) as job:
    job.train_stack(snakemake.wildcards.call, snakemake.wildcards.stack)
