rule corpus:
    """The training data of one task."""
    input:
        flag=lambda wildcards: graph.get_flag("corpus", wildcards),
    output:
        corpus="results/{experiment}/data/{task}/corpus.npz",
    log:
        "results/{experiment}/logs/corpus/{task}.log",
    priority: 4
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("corpus", wildcards),
    script:
        SCRIPTS / "corpus.py"


rule holdout:
    """Held-out data to score on."""
    input:
        flag=lambda wildcards: graph.get_flag("holdout", wildcards),
    output:
        holdout="results/{experiment}/data/{task}/holdout-k{examples}.npz",
    log:
        "results/{experiment}/logs/holdout/{task}-k{examples}.log",
    priority: 4
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("holdout", wildcards),
    script:
        SCRIPTS / "holdout.py"


rule probe:
    """A smaller held-out set, scored during training."""
    input:
        flag=lambda wildcards: graph.get_flag("probe", wildcards),
    output:
        probe="results/{experiment}/data/{task}/probe.npz",
    log:
        "results/{experiment}/logs/probe/{task}.log",
    priority: 4
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("probe", wildcards),
    script:
        SCRIPTS / "probe.py"
