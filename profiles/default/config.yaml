# Snakemake loads this by itself, with any other profile too.
rerun-incomplete: true
nolock: true # sca takes its own lock, which a killed call does not leave behind
scheduler: greedy
logger: sca # the console that the setting `log` describes
