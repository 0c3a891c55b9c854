"""One pass over a config's YAML nodes before they become values: text stays text, and each setting's line is kept."""

from ruamel.yaml import MappingNode, Node, ScalarNode, SequenceNode

from sca.settings.errors import ScaError

MAX_DEPTH = 20
MAX_NODES = 100_000  # with every alias expanded
# Settings whose values are names or words, however much they look like numbers or dates.
TEXT_SETTINGS = {"title", "question", "label", "like", "reference", "baseline", "conditions", "published"}
TEXT_SETTINGS |= {"scale", "store", "plugins", "concept", "ops", "withhold", "from", "condition", "edit", "name"}
TEXT_SETTINGS |= {"text", "description", "answer", "font", "objective", "removal", "data_file"}
_TAG = "tag:yaml.org,2002:"
_NO_BREAK = "\N{NO-BREAK SPACE}"  # common in text from web pages; YAML does not parse it as whitespace

SettingPath = tuple[str | int, ...]  # mapping keys and list indices


def describe_no_break_space(text: str, first_line: int = 1) -> str:
    """Name the first line of `text` that has a no-break space, if any does."""
    if _NO_BREAK not in text:
        return ""
    line = first_line + text.partition(_NO_BREAK)[0].count("\n")
    return f"Line {line} has a no-break space; type a plain one in its place."


def _join_path(path: SettingPath) -> str:
    return ".".join(map(str, path))


def _is_component_setting(keys: list[str]) -> bool:
    """Return whether `keys` lead to a parameter of a component's function, which may have any name and type."""
    match keys:
        case ["experiments", _, "conditions", _, *rest] | ["experiments" | "scales" | "tasks", _, *rest]:
            return _is_component_setting(rest)
        case ["recipe", *rest]:
            return _is_component_setting(rest)
        case ["sweep", *rest]:
            return _is_component_setting(".".join(rest).split("."))
        case ["sections", section, option, *_]:
            is_common_option = option in ("label", "title", "conditions", "baseline")
            return not is_common_option and section not in ("note", "figure", "table")
        case ["terms" | "objective" | "removal" | "measurements", _, _, *_]:
            return True
    return False


def _get_keys(path: SettingPath) -> list[str]:
    return [part for part in path if isinstance(part, str) and part != "<<"]


def _is_text_setting(keys: list[str]) -> bool:
    if not keys or keys[-2:-1] == ["gates"]:  # whose `removal` is a number
        return False
    return keys[-1].rpartition(".")[2] in TEXT_SETTINGS and not _is_component_setting(keys)


class NodeVisitor:
    """Retags the nodes of one document in place. `source` names that document in messages."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.locations: dict[str, str] = {}  # dotted path -> "line 3 of mine.yaml"
        self.node_count = 0

    def visit_node(self, node: Node, path: SettingPath = ()) -> None:
        """Check and retag `node` and everything below it."""
        self.node_count += 1
        if len(path) > MAX_DEPTH:
            raise ScaError(f"{self.source}: {path[0]} is nested too deeply; does an alias refer to itself?")
        if self.node_count > MAX_NODES:
            raise ScaError(f"{self.source} has more than {MAX_NODES:,} values once its aliases are expanded.")
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._record_location((*path, index), item)
                self.visit_node(item, (*path, index))
        elif isinstance(node, MappingNode):
            self._visit_mapping(node, path)
        elif node.tag != _TAG + "null":
            if node.tag == _TAG + "timestamp" or _is_text_setting(_get_keys(path)):
                node.tag = _TAG + "str"
        elif len(path) == 2 and path[0] == "experiments" and not node.value:
            raise ScaError(
                f"{_join_path(path)}: has no value. Indent its settings under it, or write `null` to remove it. "
                f"({self.locations[_join_path(path)]})"
            )

    def _record_location(self, path: SettingPath, node: Node) -> None:
        location = f"line {node.start_mark.line + 1} of {self.source}"
        self.locations[_join_path(path)] = location
        # Messages name a section's options without the section's index.
        self.locations.setdefault(".".join(_get_keys(path)), location)

    def _visit_mapping(self, node: MappingNode, path: SettingPath) -> None:
        lines: dict[str, int] = {}
        keys_are_names = not _is_component_setting(_get_keys(path))
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise ScaError(f"{_join_path(path)}: the key on line {line} of {self.source} must be a name.")
            name = key.value
            if advice := describe_no_break_space(name, line):
                raise ScaError(f"{self.source}: {advice}")
            if name in lines:
                dotted_path = _join_path((*path, name))
                raise ScaError(f"{dotted_path}: duplicate key, on lines {lines[name]} and {line} of {self.source}.")
            lines[name] = line
            if key.tag == _TAG + "timestamp" or (keys_are_names and key.tag != _TAG + "merge"):
                key.tag = _TAG + "str"
            self._record_location((*path, name), key)
            self.visit_node(value, (*path, name))
