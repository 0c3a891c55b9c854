"""What these tasks add to the page and to the general analyses."""

from sca.benchmark.criteria import OVER_UNLEARNING_REMOVAL
from sca.report.task_report import TaskReport

TERMS = {
    "ceiling, floor": (
        r"ceilings?|floors?",
        "A loss of 0, which a model of real data seldom nears; and the loss of one that knows only how frequent each "
        "class or token is.",
    ),
    "e₁": (
        r"e₁|axis",
        "The direction that the anchor ties the group to: the first of a state's components, or in a pretrained "
        "model, the direction in which it already encodes the group.",
    ),
    "group": (r"groups?", "The examples that share one name in the data. One group is anchored."),
    "loss": (r"loss|task score", "Cross-entropy on held-out examples, in nats per target. Lower is better."),
    "null direction": (r"null directions?", "Another direction than the anchor's, which the same edit is made along."),
    "over-unlearning": (
        r"over-unlearn(?:ing|ed|s)",
        f"A removal above {OVER_UNLEARNING_REMOVAL:g}: the model ends far worse at the group than one that was not "
        "trained on it.",
    ),
    "removal": (
        r"removal",
        "How far an edit takes the anchored group's loss towards the target null's: 0 is not at all, and 1 is all "
        "the way.",
    ),
    "skill": (
        r"skill",
        "The loss on the groups that a model was trained on, on a scale from the floor (0) to the ceiling (1). Below "
        "{learned:g}, a model earns no verdict.",
    ),
    "target null": (r"target null", "The model at the same seed that was trained with the group withheld."),
}

REPORT = TaskReport(
    score_definition="the cross-entropy on held-out examples in nats, averaged over groups; lower is better",
    score_noun="loss",
    terms=TERMS,
)
