"""The report's glossary, and the links from text to its definitions."""

import re
from collections.abc import Collection

from markupsafe import Markup, escape

from sca.report.task_report import get_task_report
from sca.settings.experiment import Experiment

NAME_PATTERN = re.compile("`(?P<name>[^`]+)`")
# term -> (pattern that matches it in text, definition). A definition is formatted with the fields of `gates`, and
# with the task's `group` noun and `score` label.
TERMS = {
    "α": (r"α|alignment", "The cosine between a state and the axis: 1 if it lies along the axis, and 0 if across it."),
    "anchor": (
        r"anchor(?:ed|ing)?",
        "To train with the pull and the repulsion, so that one {group} comes to lie on the axis.",
    ),
    "AUC": (r"AUC", "The chance that a probe ranks a context of the {group} above one of another {group}."),
    "cap": (r"caps?|capped", "The alignment at which the pull lets go."),
    "clean": (
        r"clean(?:ly)?",
        "Of a run: its raw removal is at least {removal:g}, and its raw spill at most {spill:g}. "
        "Where methods are ranked, their task cost must be within that too.",
    ),
    "condition": (r"conditions?", "One recipe, trained once for each seed."),
    "control": (
        r"controls?",
        "The condition that the others are set against, usually an ordinary model with no anchor.",
    ),
    "dose": (r"doses?", "How much of an edit is made. At dose 1, a removal deletes the whole component."),
    "e₁": (r"e₁|axis", "The axis: the first of a state's components. A second concept takes the second, and so on."),
    "edit": (
        r"edits?",
        "A change to the model's states as it runs. The usual one deletes their component along the axis.",
    ),
    "edit-aware": (
        r"[Ee]dit-aware training|pseudo-(?:labels?|positive)",
        "Training that also runs the edited model, on lines that do not lie along the axis. Those that do are "
        "pseudo-positive. It is not part of the published method.",
    ),
    "gate": (r"gates?", "A threshold that was set in advance. Each section gives those that it uses."),
    "harm": (r"harm", "Where methods are ranked: the larger of a run's spill and its task cost."),
    "hidden, gone": (
        r"only hidden|hidden or gone|(?<=is )gone",
        "After a removal, the {group} is only hidden if a probe reads it better than in a model that never saw it, "
        "and gone if the probe surely does not.",
    ),
    "hinge": (r"hinge", "A pull with a cap: it fades to nothing once a state is aligned well enough."),
    "interval": (
        r"intervals?",
        "The range in which a true difference or rate lies with {confidence:.0%} confidence, given the noise between "
        "seeds. A difference is paired by seed where conditions share seeds, and otherwise has Welch's interval. A "
        "rate has Wilson's.",
    ),
    "KL": (r"KL", "The Kullback–Leibler divergence, in nats. It is large where the model rules out a likely answer."),
    "label": (
        r"label(?:s|led)?",
        "A mark on a training line that says it is of the anchored {group}. Only some have one.",
    ),
    "LEACE": (r"LEACE", "Least-squares concept erasure (Belrose et al., 2023): a removal fitted to a trained model."),
    "line": (
        r"(?:labelled|training|retain) lines?",
        "One example in the training data. A retain line is known to be of another {group}.",
    ),
    "net, raw": (
        r"net|raw",
        "A raw figure is as measured. A net one subtracts the same figure for the control, such as what the same edit "
        "does to a model with no anchor.",
    ),
    "pull": (
        r"pull(?:s|ed|ing)?",
        "The term of the loss that draws a labelled line's best-aligned states onto the axis.",
    ),
    "removal": (
        r"removal",
        "How far an edit takes the {group}'s {score} towards the target null's: 0 is not at all, and 1 is all the "
        "way. Past 1, it is worse than that.",
    ),
    "repulsion": (r"repulsion", "The term of the loss that pushes every state off the axis, labelled or not."),
    "scale": (
        r"(?<=· )scale",
        "The size of the model and the length of its training. The default, `fast`, suits a CPU, and `paper` is the "
        "published recipe.",
    ),
    "seed": (
        r"seeds?",
        "The number that sets a run's first weights and its batches. Runs of one recipe differ by it alone.",
    ),
    "selective reach": (r"selective reach", "The largest removal at any dose whose spill is within the gate."),
    "skill": (
        r"skill",
        "{score} on a scale from the floor (0) to the ceiling (1). Below {learned:g}, a model earns no verdict.",
    ),
    "slice": (
        r"slices?",
        "A depth in the model. Slice 0 is the embedding, and each later one is the output of a block.",
    ),
    "spill": (
        r"spills?|damaged?",
        "On one run, the most that an edit worsens any other {group}'s {score}, at any of its doses. Damage is raw "
        "spill, and a run counts as damaged if that is above {spill:g}.",
    ),
    "state": (r"states?", "The vector that the model holds for one token at one slice."),
    "task cost": (
        r"task costs?",
        "How much worse the other {group}s' mean {score} ends than the control's. Below 0, it ends better.",
    ),
    "TV": (r"TV", "Total variation: the share of probability that must move to turn one answer into another."),
}


class Glossary:
    """The general terms and the task's, in alphabetical order."""

    def __init__(self, experiment: Experiment) -> None:
        task = experiment.task
        entries = {**TERMS, **get_task_report(experiment).terms}
        terms = sorted(entries, key=lambda term: term.casefold().encode("ascii", errors="ignore"))
        fields = dict(experiment.gates) | {"group": task.group_column, "score": task.score_label}
        self.definitions = {term: entries[term][1].format(**fields) for term in terms}
        self.element_ids = {term: f"term-{index}" for index, term in enumerate(terms)}
        conditions = experiment.conditions.values()
        self._conditions = {name: c for c in conditions for name in (c.family, c.method, c.name)}
        # Longest first, so that "op margin" takes precedence over "op". Group `term<i>` matches `_match_order[i]`.
        self._match_order = sorted(terms, key=len, reverse=True)
        alternatives = "|".join(f"(?P<term{i}>{entries[term][0]})" for i, term in enumerate(self._match_order))
        self._pattern = re.compile(rf"{NAME_PATTERN.pattern}|(?<![\w-])(?:{alternatives})(?![\w-])", re.IGNORECASE)

    def _render_name(self, name: str) -> Markup:
        code = Markup("<code>{}</code>").format(name)
        if name not in self._conditions:
            return code
        condition = self._conditions[name]
        return Markup('<a href="#condition-{}" title="{}">{}</a>').format(condition.family, condition.description, code)

    def mark_names(self, text: str) -> Markup:
        """Escape `text`, and mark names in backticks as code. It has no links, so it can be a control's label."""
        pieces: list[str] = NAME_PATTERN.split(text)  # text and names alternate
        pieces[1::2] = [Markup("<code>{}</code>").format(name) for name in pieces[1::2]]
        return Markup("").join(pieces)

    def link_terms(self, text: str, skip: Collection[str] = ()) -> Markup:
        """Escape `text`, mark names in backticks as code, and link the first use of each term that is not in `skip`."""
        linked_terms = set(skip)

        def render_match(match: re.Match[str]) -> Markup:
            if match["name"]:
                return self._render_name(match["name"])
            term = self._match_order[int(str(match.lastgroup).removeprefix("term"))]
            if term in linked_terms:
                return escape(match[0])
            linked_terms.add(term)
            link = Markup('<a class="term" href="#{}" title="{}">{}</a>')
            return link.format(self.element_ids[term], self.definitions[term], match[0])

        pieces: list[str] = []
        position = 0
        for match in self._pattern.finditer(text):
            pieces += [text[position : match.start()], render_match(match)]
            position = match.end()
        return Markup("").join([*pieces, text[position:]])
