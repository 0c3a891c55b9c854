# A SLURM cluster: a GPU job for each stack of runs, and a CPU job for each measurement. Data, tables, figures and the
# report are made where Snakemake runs. Fill in your account and CPU partition here, and your GPU partition in gpu.smk.
snakefile: gpu.smk
executor: slurm
jobs: 50
local-cores: 2
latency-wait: 60
default-resources:
  # slurm_account: mine
  # slurm_partition: cpu
  mem_mb: 4000
  runtime: 30
