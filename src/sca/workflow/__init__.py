"""What the Snakemake rules call: the files of an experiment, and the jobs that make them."""
