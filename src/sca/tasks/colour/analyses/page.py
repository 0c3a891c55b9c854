"""What the colour task adds to the page and to the general analyses."""

from pathlib import Path

from sca.report.task_report import TaskReport
from sca.tasks.colour.analyses.published_recipe import describe_scope

HEADINGS = {
    "hsv_skill": "HSV skill",
    "worst_op": "worst op, net",
    "worst_op_raw": "worst op, raw",
    "take_up": "take-up",
}
CAPTIONS = {
    "task-score": "Held-out EEM. A dot is a run, and a bar is the mean. Right is better, and the triangle is the "
    "ceiling.",
    "contrasts": "Each run less its baseline at the same seed, or less the baseline's mean if they are not paired. A "
    "bar is the mean. The band is the interval of that difference; one that crosses zero is unresolved. Right is "
    "better, except for spill.",
    "cleaner": "A dot is a run, and a bar is the mean. The dotted line is the baseline's mean. A good edit lies right "
    "of the dashed gate on removal and left of it on damage, and a higher task score is better. All are as measured, "
    "with no control subtracted.",
}
TERMS = {
    "Bayes predictive": (
        r"Bayes predictive|ideal predictor",
        "The best possible answer to a query: every op's answer, weighted by how well that op fits the examples.",
    ),
    "ceiling, floor": (
        r"ceilings?|floors?",
        "The EEM of the Bayes predictive, and that of a predictor which ignores the examples.",
    ),
    "coarse task": (
        r"coarse (?:task|part)",
        "The same ops on fewer colours, which some recipes start on to save time.",
    ),
    "context": (r"contexts?", "One line of the task: a few solved examples of an unnamed op, and then a query."),
    "EEM": (
        r"EEM|task score",
        "Expected exact match: the chance that the model's answer to a query agrees with the true op's.",
    ),
    "gap": (r"gaps?", "The ceiling less the model's EEM."),
    "grades": (
        r"grades",
        "Of an edit: its removal reaches the gate, and the op's loss never falls by more than {dip:g} as the dose "
        "grows.",
    ),
    "holdout": (
        r"holdout|held-out",
        "Contexts that are drawn apart from the training ones, and used only for scoring.",
    ),
    "HSV ops": (
        r"HSV (?:ops?|skill)|hardest (?:ops|operations)",
        "The three ops that copy a hue, a saturation or a brightness. They are the last to be learned.",
    ),
    "landing": (r"landing", "The share of the model's distance from the target null that the edit closes."),
    "leak": (r"leak", "The chance that a model puts on answers which another op gives and the true op does not."),
    "op": (r"ops?", "An operation that makes one colour out of two."),
    "op margin": (
        r"(?:op )?margins?",
        "How far mean α on the anchored op exceeds that on all contexts, at the role where it does so most.",
    ),
    "pooled": (
        r"pooled",
        "Of a pull: it takes a soft minimum over slices as well as positions, so the model may choose the depth at "
        "which it holds the op. Of figures for several example counts: taken together.",
    ),
    "posterior": (r"posterior", "How likely an op is, given the examples of a context."),
    "probe": (
        r"probes?",
        "A linear classifier that is fitted to the states. The probe set is a small holdout, scored during training.",
    ),
    "recovery": (
        r"recovery",
        "How far a removed op's EEM has come back, from the target null's (0) to the control's (1).",
    ),
    "replicate": (
        r"replicate",
        "The runs at fresh seeds, on which the authors judged a hypothesis that earlier runs suggested.",
    ),
    "risen": (r"risen|rose", "Of a run: its mean skill on the HSV ops has reached {risen:g}."),
    "role": (r"roles?", "A token's place in its line, such as the answer of the second example."),
    "seed band": (r"seed band", "Twice the standard error of the difference between two conditions' mean EEM."),
    "take-up": (r"take-up", "How far an edit makes other contexts answer with an op, from 0 to 1."),
    "target null": (r"target null", "What an ideal predictor would answer if it had never heard of the removed op."),
}

REPORT = TaskReport(
    score_definition="the chance that the model's answer to a held-out query agrees with the true op's",
    group_noun="operation",
    extra_skill_columns=("hsv_skill",),
    headings=HEADINGS,
    captions=CAPTIONS,
    terms=TERMS,
    template_directory=Path(__file__).with_name("templates"),
    describe_scope=describe_scope,
)
