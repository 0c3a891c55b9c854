"""Rendering of the report: a self-contained HTML page, and its findings as plain text."""

import base64
import gzip
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from jinja2 import Environment, FunctionLoader, StrictUndefined
from PIL import Image

from sca import DISTRIBUTION
from sca.cache import registry, sources
from sca.report import overview, prose
from sca.report.glossary import Glossary
from sca.report.palette import get_condition_colours
from sca.report.prose import Writeup
from sca.report.ratios import NEAR_ZERO
from sca.report.results import NO_VERDICT, Results
from sca.report.task_report import get_task_report
from sca.settings.components import Component
from sca.settings.conditions import describe_recipe
from sca.settings.errors import ScaError
from sca.settings.experiment import Condition, Experiment
from sca.settings.files import format_setting
from sca.settings.report import FigureConfig, SectionConfig

PIXELS_PER_POINT = 96 / 72
WEBP_PIXEL_RATIO = 1.8  # image pixels per CSS pixel


@dataclass
class RenderedSection:
    id: str
    label: str
    title: str
    writeup: Writeup
    figures: list[dict[str, Any]]
    conditions: list[str]
    divergence: str  # counts its runs that diverged

    @property
    def has_details(self) -> bool:
        """Whether it has more to display than its one line."""
        writeup = self.writeup
        parts = writeup.rule, writeup.paragraphs, writeup.more, writeup.points, writeup.tables, writeup.widget
        return bool(self.figures or any(parts) or (writeup.headline and writeup.finding))


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _compress_bytes(data: bytes) -> str:
    """Return `data` as base64 of gzip, which page.js decompresses."""
    return _encode_base64(gzip.compress(data, mtime=0))


def _embed_images(svg_path: Path, webp_path: Path) -> dict[str, Any]:
    """Return both layouts of a figure with their sizes in CSS pixels, so that loading one does not move the page."""
    with svg_path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, ["start"]))
    svg_size = [round(float(points) * PIXELS_PER_POINT) for points in root.attrib["viewBox"].split()[2:]]
    with Image.open(webp_path) as image:
        webp_size = [round(pixels / WEBP_PIXEL_RATIO) for pixels in image.size]
    images = {"svg": _compress_bytes(svg_path.read_bytes()), "webp": _encode_base64(webp_path.read_bytes())}
    return images | {"svg_size": svg_size, "webp_size": webp_size}


def _embed_figure(results: Results, name: str, writeup: Writeup) -> dict[str, Any]:
    figure = registry.get_component("figure", name, task_name=results.experiment.task.name)
    selected_conditions = results.experiment.figures.get(name, FigureConfig()).conditions
    captions = {**get_task_report(results.experiment).captions, **writeup.captions}
    caption = prose.join_sentences(
        captions.get(name, figure.caption),
        selected_conditions and f"It draws only {prose.format_names(selected_conditions)}.",
    )
    svg, webp = (results.get_input_path("figure", name=name, format=suffix) for suffix in ("svg", "webp"))
    return {"name": name, "caption": caption, "tables": figure.tables, **_embed_images(svg, webp)}


def _call_section(results: Results, config: SectionConfig, component: Component) -> Writeup:
    writeup = results.call_component(component, config)
    if isinstance(writeup, str):
        return Writeup(writeup)
    if not isinstance(writeup, Writeup):
        raise ScaError(f"the section {config.part!r} must return text or a Writeup, not a {type(writeup).__name__}.")
    return writeup


def _describe_seeds(results: Results, config: SectionConfig, runs: pd.DataFrame) -> str:
    """Return a sentence on the section's `seeds`, or "" if its `runs` are all those of its conditions."""
    total = len(results.select_section_rows(config.model_copy(update={"seeds": None}), "runs"))
    seeds = prose.format_list(runs["seed"].unique())
    return f"This uses only {len(runs)} of {total} runs, at the seeds {seeds}." if len(runs) < total else ""


def _render_sections(results: Results, has_learned: bool) -> tuple[list[RenderedSection], list[tuple[str, str]]]:
    """Return the sections that apply, and the title of each other one with the reason for omitting it.

    The id of a section that is listed more than once has a numeric suffix from its second occurrence.
    """
    sections, omissions = [], []
    occurrences: Counter[str] = Counter()
    for config, component, reason in registry.resolve_sections(results.experiment):
        title = config.title or component.title
        if reason:
            omissions.append((title, reason))
            continue
        writeup = _call_section(results, config, component)
        if not has_learned and writeup.headline:
            writeup = replace(writeup, headline="No verdict.", finding="", verdict=writeup.verdict and NO_VERDICT)
        occurrences[config.part] += 1
        element_id = config.part if occurrences[config.part] == 1 else f"{config.part}-{occurrences[config.part]}"
        figures = [_embed_figure(results, name, writeup) for name in component.figures]
        conditions = results.experiment.list_section_conditions(config)
        runs = results.select_section_rows(config, "runs")
        writeup = replace(writeup, caveat=prose.join_sentences(_describe_seeds(results, config, runs), writeup.caveat))
        divergence = overview.describe_divergence(runs)
        sections.append(RenderedSection(element_id, config.label, title, writeup, figures, conditions, divergence))
    return sections, omissions


def _select_answer_sections(results: Results, sections: list[RenderedSection]) -> list[RenderedSection]:
    """Return the `sections` named in `answer`. The default is `edit`, or else the first with a finding."""
    sections_by_id = {
        section.id: section for section in sections if section.writeup.headline or section.writeup.finding
    }
    named = [sections_by_id[name] for name in results.experiment.answer if name in sections_by_id]
    if named:
        return named
    return [sections_by_id["edit"]] if "edit" in sections_by_id else list(sections_by_id.values())[:1]


def _embed_tables(results: Results) -> dict[str, str]:
    """Return the compressed contents of each input table, by name."""
    tables = sorted(path for path in results.inputs if path.parent.name == "tables")
    return {path.stem: _compress_bytes(path.read_bytes()) for path in tables}


def _read_template(experiment: Experiment, name: str) -> str | None:
    """Return the general or task-specific template called `name`, or None if neither exists."""
    for directory in (Path(__file__).with_name("templates"), get_task_report(experiment).template_directory):
        if directory and (directory / name).exists():
            return sources.read_text(directory / name)
    return None


def create_environment(experiment: Experiment, glossary: Glossary) -> Environment:
    """Return the Jinja environment of the general templates and of those of the task of `experiment`."""
    environment = Environment(
        loader=FunctionLoader(partial(_read_template, experiment)),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "format_list": prose.format_list,
        "format_names": prose.format_names,
        "format_count": prose.format_count,
        "format_setting": format_setting,
        "near_zero": NEAR_ZERO,
    }
    environment.filters |= {"link_terms": glossary.link_terms, "mark_names": glossary.mark_names}
    environment.filters["compress"] = lambda text: _compress_bytes(text.encode())
    return environment


def render_report(results: Results, outdated: list[tuple[str, int]], command: str) -> tuple[str, str]:
    """Return the HTML page and its text summary. `outdated` lists the runs that earlier code trained."""
    experiment = results.experiment
    unlearned = overview.describe_unlearned(results)
    sections, omissions = _render_sections(results, has_learned=not unlearned)
    answer_sections = [] if unlearned else _select_answer_sections(results, sections)
    opening_figure = answer_sections[0].figures.pop(0) if answer_sections and answer_sections[0].figures else None
    figures = [opening_figure] if opening_figure else []
    figures += [figure for section in sections for figure in section.figures]
    for number, figure in enumerate(figures, 1):
        figure["number"] = number
    hardware = results.table("runs").groupby(["device", "backend"]).size()
    scope = get_task_report(experiment).describe_scope(experiment)
    glossary = Glossary(experiment)
    writeups = [unlearned] if unlearned else [section.writeup for section in sections]
    answer_writeups = [unlearned] if unlearned else [section.writeup for section in answer_sections]
    caveats = [writeup.caveat for writeup in answer_writeups]
    families: dict[str, list[Condition]] = {}
    for condition in experiment.conditions.values():
        families.setdefault(condition.family, []).append(condition)
    context = {
        "experiment": experiment,
        "sections": sections,
        "omissions": omissions,
        "answer": overview.compose_answer(answer_writeups, overview.describe_divergence(results.table("runs"))),
        "answer_ids": [section.id for section in answer_sections],
        "opening_figure": opening_figure,
        "uncertainty": overview.describe_uncertainty(results, caveats, scope),
        "warnings": overview.list_warnings(results, outdated),
        "limits": overview.collect_limits(results, writeups, scope),
        "unlearned": bool(unlearned),
        "hardware": [f"{device}, {backend} back end" for device, backend in hardware.index],
        "scope": scope,
        "families": families,
        "colours": get_condition_colours(experiment),
        "settings": describe_recipe(experiment.recipe),
        "terms": [(glossary.element_ids[term], term, text) for term, text in glossary.definitions.items()],
        "downloads": _embed_tables(results),
        "provenance": {"version": version(DISTRIBUTION), "date": date.today().isoformat(), "command": command},
    }
    environment = create_environment(experiment, glossary)
    page = environment.get_template("report.html").render(context)
    summary = environment.get_template("summary.txt").render(context)
    return page, summary
