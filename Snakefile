# Sparse Concept Anchoring, from corpus to report. Settings are in config.yaml.
#
#   results/<experiment>/
#     data/<task>/                 corpus.npz  holdout-k3.npz  probe.npz      rules/data.smk
#     runs/<condition>/<seed>/     checkpoint.safetensors  trajectory.csv     rules/train.smk
#                                  scores.parquet  edits.parquet  ...         rules/score.smk
#     tables/<name>.csv  figures/<name>.svg  report.html                      rules/report.smk
#
# `graph` lists the inputs that depend on the config. It also gives each job two things:
#   key    a hash of the job's settings and code
#   flag   an input file that is newer than the outputs only if they were made under another key, or were modified

from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"


rule all:
    default_target: True
    input:
        graph.default_targets,


include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/score.smk"
include: "rules/report.smk"
