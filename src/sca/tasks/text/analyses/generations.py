"""A few continuations before and after the main edit."""

from sca.report.prose import Table, Writeup, format_table
from sca.report.results import Results
from sca.settings import components

HEADINGS = {"group": "group", "prompt": "prompt", "before": "before the edit", "after": "after the edit"}


@components.section("generations", title="What the model writes", tables="generations", needs=["anchor", "edit"])
def render_section(results: Results) -> Writeup:
    tables: list[Table] = []
    for name, rows in results.select_section_rows("generations", "generations").groupby("condition", sort=False):
        seed = rows["seed"].iloc[0]
        caption = f"{name}, at seed {seed}."
        tables.append(format_table(caption, "generations", rows[rows["seed"] == seed], HEADINGS, bool(tables)))
    return Writeup(
        question="How does a text continue before and after the edit?",
        rule="Each prompt is the start of a held-out text. Its two continuations are sampled with the same random "
        "numbers, without the edit and with it at the full dose. They are the first drawn, and are not a measurement.",
        tables=tables,
    )
