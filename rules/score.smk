rule score:
    """The unedited model on each of its holdouts."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        holdouts=graph.list_holdouts,
        flag=lambda wildcards: graph.get_flag("score", wildcards),
    output:
        scores="results/{experiment}/runs/{condition}/{run}/scores.parquet",
        alignment="results/{experiment}/runs/{condition}/{run}/alignment.parquet",
        evidence="results/{experiment}/runs/{condition}/{run}/evidence.parquet",
    log:
        "results/{experiment}/logs/score/{condition}/{run}.log",
    priority: 1
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("score", wildcards),
    script:
        SCRIPTS / "score.py"


rule edit:
    """Every declared edit at every dose."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        holdouts=graph.get_main_holdout,
        scores="results/{experiment}/runs/{condition}/{run}/scores.parquet",
        flag=lambda wildcards: graph.get_flag("edit", wildcards),
    output:
        edits="results/{experiment}/runs/{condition}/{run}/edits.parquet",
        targets="results/{experiment}/runs/{condition}/{run}/targets.csv",
        confusion="results/{experiment}/runs/{condition}/{run}/confusion.csv",
        distance="results/{experiment}/runs/{condition}/{run}/distance.csv",
        examples="results/{experiment}/runs/{condition}/{run}/examples.npz",
    log:
        "results/{experiment}/logs/edit/{condition}/{run}.log",
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("edit", wildcards),
    script:
        SCRIPTS / "edit.py"


rule locate:
    """Removal and spill by slice and kind of token, and a projection of the states."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        holdouts=graph.get_main_holdout,
        scores="results/{experiment}/runs/{condition}/{run}/scores.parquet",
        flag=lambda wildcards: graph.get_flag("locate", wildcards),
    output:
        sites="results/{experiment}/runs/{condition}/{run}/sites.csv",
        tokens="results/{experiment}/runs/{condition}/{run}/tokens.csv",
        states="results/{experiment}/runs/{condition}/{run}/states.csv",
    log:
        "results/{experiment}/logs/locate/{condition}/{run}.log",
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("locate", wildcards),
    script:
        SCRIPTS / "locate.py"


rule remove:
    """The model after a condition's method of removal, and its scores."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        holdouts=graph.list_benchmark_holdouts,
        withheld=graph.list_withheld_checkpoints,
        corpus=graph.get_corpus,
        flag=lambda wildcards: graph.get_flag("remove", wildcards),
    output:
        removed="results/{experiment}/runs/{condition}/{run}/removed.safetensors",
        removal="results/{experiment}/runs/{condition}/{run}/removal.csv",
    log:
        "results/{experiment}/logs/remove/{condition}/{run}.log",
    conda:
        ENVIRONMENT
    resources:
        **graph.get_gpu_resources("remove"),
    params:
        key=lambda wildcards: graph.get_key("remove", wildcards),
    script:
        SCRIPTS / "remove.py"


rule relearn:
    """Fine-tunes of that model, which measure how soon the concept is relearned."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/removed.safetensors",
        holdouts=graph.list_benchmark_holdouts,
        withheld=graph.list_withheld_checkpoints,
        control=graph.list_control_checkpoints,
        flag=lambda wildcards: graph.get_flag("relearn", wildcards),
    output:
        relearning="results/{experiment}/runs/{condition}/{run}/relearning.csv",
    log:
        "results/{experiment}/logs/relearn/{condition}/{run}.log",
    conda:
        ENVIRONMENT
    resources:
        **graph.get_gpu_resources("relearn"),
    params:
        key=lambda wildcards: graph.get_key("relearn", wildcards),
    script:
        SCRIPTS / "relearn.py"


rule bake:
    """A text model after its removal, as a directory that `from_pretrained` opens. It is not kept in the store."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        flag=lambda wildcards: graph.get_flag("bake", wildcards),
    output:
        weights="results/{experiment}/runs/{condition}/{run}/model/model.safetensors",
        config="results/{experiment}/runs/{condition}/{run}/model/config.json",
        tokenizer="results/{experiment}/runs/{condition}/{run}/model/tokenizer_config.json",
        losses="results/{experiment}/runs/{condition}/{run}/model/losses.csv",
    log:
        "results/{experiment}/logs/bake/{condition}/{run}.log",
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("bake", wildcards),
    script:
        SCRIPTS / "bake.py"


rule measure:
    """Any measurement that returns one table, such as a plugin's."""
    input:
        checkpoint="results/{experiment}/runs/{condition}/{run}/checkpoint.safetensors",
        flag=lambda wildcards: graph.get_flag("measure", wildcards),
    output:
        measurement="results/{experiment}/runs/{condition}/{run}/{name}.parquet",
    log:
        "results/{experiment}/logs/measure/{condition}/{run}/{name}.log",
    wildcard_constraints:
        name=r"(?!(?:scores|alignment|evidence|edits)\.parquet)[^/]+",
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("measure", wildcards),
    script:
        SCRIPTS / "measure.py"
