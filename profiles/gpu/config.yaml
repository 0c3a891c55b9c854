# The GPUs of this machine.
__use_yte__: true
__definitions__:
  - from glob import glob
snakefile: gpu.smk
cores: all
resources:
  # Two jobs per GPU: one trains while the next starts. More would only wait, on cores that could measure finished runs.
  gpu: ?2 * max(1, len(glob("/dev/nvidia[0-9]*")))
