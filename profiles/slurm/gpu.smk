# The project's Snakefile, with `device: cuda` and `scale: paper` as the defaults.
from sca.workflow.profiles import use_gpu

# The resources are those of the rules `stack`, `remove` and `relearn`.
use_gpu(
    workflow,
    # slurm_partition="gpu",
    gpu=1,  # or gres="gpu:1", if your cluster asks for that
    mem_mb=16000,
    runtime=120,  # a stack that runs out of time resumes on the next call
)


include: "../../Snakefile"


rule gpu_reports:
    default_target: True
    input:
        lambda wildcards: graph.default_targets,
