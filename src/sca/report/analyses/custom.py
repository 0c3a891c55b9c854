"""Sections that display a user's text, any figure or any table."""

from sca.report.prose import Writeup, format_table
from sca.report.results import Results
from sca.settings import components

MAX_ROW_COUNT = 500


@components.section("note", title="Note", takes=[])
def render_note_section(*, text: str) -> Writeup:
    """Display `text`. A blank line starts a paragraph."""
    return Writeup(paragraphs=text.split("\n\n"))


@components.section("figure", title="{name}", figures="{name}", takes=[])
def render_figure_section(*, name: str, text: str = "") -> Writeup:
    """Display the figure `name`, with `text` as its caption if given."""
    return Writeup(captions={name: text} if text else {})


@components.section("table", title="{name}", tables="{name}", takes=[])
def render_table_section(results: Results, *, name: str, text: str = "") -> Writeup:
    """Display the first `MAX_ROW_COUNT` rows of the table `name`, with `text` as its caption."""
    rows = results.table(name)
    truncation_note = f" The first {MAX_ROW_COUNT} of {len(rows):,} rows." if len(rows) > MAX_ROW_COUNT else ""
    return Writeup(
        tables=[
            format_table(text + truncation_note, name, rows.head(MAX_ROW_COUNT), {column: column for column in rows})
        ]
    )
