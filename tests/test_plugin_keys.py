"""However a plugin's code reaches a value, an edit that changes the value changes the key."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT

import sca
from sca.cache.plugin_code import fingerprint_component, restrict_reads
from sca.settings.components import DECLARED
from sca.settings.plugins import load_plugin

DECLARE = '@sca.measurement("m")\ndef measure(model):\n    '
DECLARE_READS = '@sca.measurement("m", reads="k.txt")\ndef measure(model):\n    '
HERE = "import pathlib\nHERE = pathlib.Path(__file__).parent\n"
FACTORY = "def make(value):\n    def measure(model): return value\n    return measure\n"
REGISTRY = "FUNCTIONS = []\n@FUNCTIONS.append\ndef get_value(): return VALUE\n"
SIBLING = '@sca.term("other")\ndef other(states): return VALUE\n'
ADD_DIRECTORY = "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent / 'lib'))\n"
CASES = {
    "registry": {"plugin.py": REGISTRY + DECLARE + "return FUNCTIONS[0]()"},
    "closure": {"plugin.py": FACTORY + 'declared = sca.measurement("m")(make(VALUE))'},
    "factory in a helper": {"plugin.py": 'import utils\nsca.measurement("m")(utils.make(VALUE))', "utils.py": FACTORY},
    "global": {"plugin.py": "def set_up():\n    global K\n    K = VALUE\nset_up()\n" + DECLARE + "return K"},
    "another directory": {
        "plugin.py": ADD_DIRECTORY + "import utils\n" + DECLARE + "return utils.K",
        "lib/utils.py": "K = VALUE",
    },
    "dynamic import": {
        "plugin.py": "utils = __import__('utils')\n" + DECLARE + "return utils.K",
        "utils.py": "K = VALUE",
    },
    "relative import": {
        "plugin.py": "from package.first import get_value\n" + DECLARE + "return get_value()",
        "package/first.py": "def get_value():\n    from .second import K\n    return K",
        "package/second.py": "K = VALUE",
    },
    "file read on loading": {
        "plugin.py": HERE + "K = int((HERE / 'k.txt').read_text())\n" + DECLARE + "return K",
        "k.txt": "VALUE",
    },
    "file run on loading": {
        "plugin.py": HERE + "import runpy\nK = runpy.run_path(HERE / 'k.py')['K']\n" + DECLARE + "return K",
        "k.py": "K = VALUE",
    },
    "declared file": {"plugin.py": HERE + DECLARE_READS + "return int((HERE / 'k.txt').read_text())", "k.txt": "VALUE"},
    "value of an exception": {
        "plugin.py": DECLARE + "try: raise StopIteration(VALUE)\n    except StopIteration as e: return e.value"
    },
    "side effect in a log call": {
        "plugin.py": "import logging\nlog = logging.getLogger()\nK = []\n"
        + DECLARE
        + "log.debug('%s', K.append(VALUE))\n    return K[0]"
    },
    "named component": {"plugin.py": SIBLING + DECLARE + "return other(None)"},
    "reflection": {"plugin.py": SIBLING + DECLARE + "return globals()['oth' + 'er'](None)"},
}


@pytest.fixture(autouse=True)
def _restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("utils", "package")]:
        del sys.modules[name]


def load_files(directory, files, value=0):
    for name, text in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        header = "import sca\n" if path.suffix == ".py" else ""
        path.write_text(header + text.replace("VALUE", str(value)))
    load_plugin(Path(directory, "plugin.py"))
    return DECLARED["measurement"]["m"]


@pytest.mark.parametrize("case", CASES)
def test_the_key_changes_with_the_value_and_only_then(case):
    keys = []
    for value in (2, 30, 2):  # of different lengths, since Python checks its bytecode by size and whole seconds
        component = load_files("plugins", CASES[case], value)
        keys.append(fingerprint_component(component))
        with restrict_reads([component], []):
            assert component.function(None) == value
        sys.modules.pop("package.second", None)
    assert keys[0] == keys[2] != keys[1]


def test_another_component_and_its_imports_change_no_key():
    figure = (
        'import json\nfrom sca import Writeup\n@sca.section("s")\ndef render(results): return json, Writeup, sca.load\n'
    )
    texts = [DECLARE + "return 1", figure + DECLARE + "return 1"]
    assert len({fingerprint_component(load_files("plugins", {"plugin.py": text})) for text in texts}) == 1


@pytest.mark.parametrize(
    ("file_name", "statement"),
    [
        ("k.txt", "PATH.read_text()"),
        ("k.txt", "try: PATH.read_text()\n    except Exception: pass"),
        ("k.txt", "from concurrent import futures\n    futures.ThreadPoolExecutor().submit(PATH.read_text).result()"),
        ("k.txt", "import sqlite3\n    sqlite3.connect(PATH).close()"),
        ("k.parquet", "import pandas\n    pandas.read_parquet(PATH)"),
        ("k.safetensors", "sca.load(PATH)"),
        ("k.safetensors", "import safetensors.numpy\n    safetensors.numpy.load_file(PATH)"),
        ("utils.py", "__import__('utils')"),
    ],
)
def test_an_undeclared_file_is_refused_by_name_unless_it_is_an_input(file_name, statement):
    plugin = HERE + f"PATH = HERE / {file_name!r}\n" + DECLARE + statement
    component = load_files("plugins", {"plugin.py": plugin, "k.txt": "", "utils.py": ""})
    pd.DataFrame({"k": [1]}).to_parquet("plugins/k.parquet")
    Path("plugins/k.safetensors").write_bytes((ROOT / "tests/format-1.safetensors").read_bytes())
    message = f"the measurement 'm' opens .*plugins/{file_name}, .* `reads=`"
    with pytest.raises(sca.ScaError, match=message), restrict_reads([component], []):
        component.function(None)
    with restrict_reads([component], [Path("plugins", file_name)]):
        component.function(None)


READS_NO_USER_FILE = """import inspect, tempfile, pandas
    inspect.stack()
    sca.recipe("smoke")
    pathlib.Path(pandas.__file__).read_text()
    (HERE / "own.txt").write_text("1")
    with tempfile.TemporaryDirectory() as directory:
        pandas.DataFrame({"k": [1]}).to_parquet(f"{directory}/k.parquet")
        return int((HERE / "own.txt").read_text()) + pandas.read_parquet(f"{directory}/k.parquet")["k"].sum()
"""


def test_a_plugin_may_read_what_it_wrote_and_the_files_of_libraries():
    component = load_files("plugins", {"plugin.py": HERE + DECLARE + READS_NO_USER_FILE})
    with restrict_reads([component], []):
        assert component.function(None) == 2


def test_two_plugins_each_get_their_own_helper_of_one_name():
    files = {"plugin.py": "import utils\n" + DECLARE + "return utils.K", "utils.py": "K = VALUE"}
    components = [load_files(f"plugins-{value}", files, value) for value in (1, 2)]
    assert [component.function(None) for component in components] == [1, 2]


def test_a_deferred_import_of_such_a_helper_is_refused():
    files = {"plugin.py": "lazy import utils\n" + DECLARE + "return utils.K", "utils.py": "K = VALUE"}
    first, _ = (load_files(f"plugins-{value}", files, value) for value in (1, 2))
    with pytest.raises(sca.ScaError, match="imports 'utils' lazily or inside a function, and another plugin"):
        fingerprint_component(first)


def test_a_helper_may_have_the_name_of_one_of_our_scripts(fresh):
    (fresh.path / "data.py").write_text("def blend(a, b): return (a + 2 * b) / 3")
    (fresh.path / "mine.py").write_text("import sca, data\nsca.op('blend')(data.blend)")
    fresh.set(plugins="mine.py", recipe={"task": {"ops": ["blend", "difference"]}})
    fresh.snakemake("results/tiny/data/base/probe.npz")
    assert (fresh.path / "results/tiny/data/base/probe.npz").exists()
