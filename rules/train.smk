rule stack:
    """Train several pending runs in one process, into the store."""
    input:
        graph.list_stack_inputs,
    output:
        done="results/.stacks/{call}-{experiment}-{stack}.done",
    log:
        "results/.logs/{call}-stack-{experiment}-{stack}.log",
    wildcard_constraints:
        call=graph.call_pattern,
        stack="[0-9]+",
    priority: 3
    conda:
        ENVIRONMENT
    resources:
        **graph.get_gpu_resources("stack"),
    script:
        SCRIPTS / "stack.py"


rule train:
    """One run, from the store if a stack or an earlier call has trained it. Only a fork has a parent."""
    input:
        corpus=graph.get_corpus,
        probe=graph.get_probe,
        parent=graph.list_parent_checkpoints,
        stack=graph.list_stack_flags,
        flag=lambda wildcards: graph.get_flag("train", wildcards),
    output:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        trajectory="results/{experiment}/runs/{condition}/{run}/trajectory.csv",
    log:
        "results/{experiment}/logs/train/{condition}/{run}.log",
    wildcard_constraints:
        run="[^/]+",
    priority: 2
    localrule: graph.is_stacked
    conda:
        ENVIRONMENT
    threads: graph.get_thread_count
    params:
        key=lambda wildcards: graph.get_key("train", wildcards),
    script:
        SCRIPTS / "train.py"


rule snapshot:
    """A checkpoint from an intermediate step of a run."""
    input:
        final=graph.get_final_checkpoint,
        flag=lambda wildcards: graph.get_flag("snapshot", wildcards),
    output:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
    log:
        "results/{experiment}/logs/snapshot/{condition}/{run}.log",
    wildcard_constraints:
        run="[^/]+/step-[0-9]+",
    priority: 2
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("snapshot", wildcards),
    script:
        SCRIPTS / "snapshot.py"
