rule table:
    """One table, from files of every run and from other tables."""
    input:
        files=graph.list_table_inputs,
        flag=lambda wildcards: graph.get_flag("table", wildcards),
    output:
        table="results/{experiment}/tables/{name}.csv",
    log:
        "results/{experiment}/logs/table/{name}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("table", wildcards),
    script:
        SCRIPTS / "table.py"


rule format_table:
    """One table as LaTeX or Markdown, with each estimate beside its interval."""
    input:
        table="results/{experiment}/tables/{name}.csv",
        flag=lambda wildcards: graph.get_flag("format_table", wildcards),
    output:
        format_table="results/{experiment}/tables/{name}.{format}",
    log:
        "results/{experiment}/logs/table/{name}.{format}.log",
    wildcard_constraints:
        format="tex|md",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("format_table", wildcards),
    script:
        SCRIPTS / "format_table.py"


rule figure:
    """One figure, as svg, png or pdf; or as webp, laid out for a phone."""
    input:
        tables=graph.list_figure_inputs,
        flag=lambda wildcards: graph.get_flag("figure", wildcards),
    output:
        figure="results/{experiment}/figures/{name}.{format}",
    log:
        "results/{experiment}/logs/figure/{name}.{format}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("figure", wildcards),
    script:
        SCRIPTS / "figure.py"


rule report:
    """The tables and figures as one offline page."""
    input:
        files=graph.list_report_inputs,
        flag=lambda wildcards: graph.get_flag("report", wildcards),
    output:
        report="results/{experiment}/report.html",
        summary="results/{experiment}/summary.txt",
    log:
        "results/{experiment}/logs/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("report", wildcards),
    script:
        SCRIPTS / "report.py"


rule methods:
    """The recipe, edits, gates and versions, as a draft of a methods section."""
    input:
        table="results/{experiment}/tables/runs.csv",
        flag=lambda wildcards: graph.get_flag("methods", wildcards),
    output:
        methods="results/{experiment}/methods.md",
    log:
        "results/{experiment}/logs/methods.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        key=lambda wildcards: graph.get_key("methods", wildcards),
    script:
        SCRIPTS / "methods.py"
