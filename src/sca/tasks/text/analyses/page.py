"""What the text task adds to the page and to the general analyses."""

from dataclasses import replace
from pathlib import Path

from sca.report.prose import Writeup
from sca.settings.experiment import Experiment
from sca.tasks.generic.analyses import page


def describe_scope(experiment: Experiment) -> Writeup:
    """Return how far the results generalise."""
    points = ["That the same holds in other models, or on other texts."]
    if any(condition.recipe.model.pretrained_id for condition in experiment.conditions.values()):
        points.append(
            "Whether what the model learned of the group in pretraining is removed. The withheld model keeps that, "
            "and lacks only the fine-tuning."
        )
    return Writeup(leaves_open=points)


REPORT = replace(
    page.REPORT,
    score_definition="the cross-entropy on held-out texts in nats per token, averaged over groups; lower is better",
    template_directory=Path(__file__).with_name("templates"),
    describe_scope=describe_scope,
)
