"""The settings of a report: its gates, figures and sections."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from sca.settings.fields import Fraction, Many, Name, Seeds, Settings

Inches = Annotated[float, Field(ge=1, le=40)]


class Thresholds(Settings):
    """The thresholds behind every verdict."""

    learned: Fraction
    on_axis: Fraction
    spill: Fraction
    removal: Fraction
    dip: Fraction
    landing: Fraction
    shortfall: Fraction
    trail: Fraction
    risen: Fraction
    hsv_gap: Fraction
    probe: Fraction
    confidence: float = Field(gt=0, lt=1)


class FigureConfig(Settings):
    """The size, the font, the title, the conditions and the colours of one figure."""

    size: tuple[Inches, Inches | None] | None = None  # a height of None fits the contents
    font_size: Annotated[float, Field(ge=3, le=48)] | None = None
    font: str | None = None
    title: str = ""
    conditions: Annotated[tuple[Name, ...], Many] = ()
    palette: Any = None  # a seaborn palette's name, a list of colours, or colours by name; checked when it is drawn


class SectionConfig(Settings):
    """One part of a report. Written as its name, or as `name: {options}`."""

    part: str
    label: str = ""
    title: str = ""
    conditions: Annotated[tuple[Name, ...], Many] = ()  # by default, all that the section applies to
    baseline: Name | None = None
    seeds: Seeds | None = None
    settings: dict[str, Any] = {}  # the arguments of its function

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"part": value}
        if isinstance(value, dict) and len(value) == 1 and "part" not in value:
            ((part, options),) = value.items()
            if isinstance(options, dict | None):
                common = {name: option for name, option in (options or {}).items() if name in cls.model_fields}
                settings = {name: option for name, option in (options or {}).items() if name not in common}
                return {"part": part, "settings": settings, **common}
        return value
