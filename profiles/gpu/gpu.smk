# The project's Snakefile, with `device: cuda` and `scale: paper` as the defaults.
from sca.workflow.profiles import use_gpu

# The resources are those of the rules `stack`, `remove` and `relearn`.
use_gpu(workflow, gpu=1)


include: "../../Snakefile"


rule gpu_reports:
    default_target: True
    input:
        lambda wildcards: graph.default_targets,
