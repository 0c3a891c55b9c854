"""examples/remove_language.py."""

import runpy
import sys

import numpy as np
import pandas as pd
from support import ROOT


def test_the_language_example_on_a_users_file(monkeypatch, capsys):
    rng = np.random.default_rng(0)
    alphabets = {"one": "aaaaabc", "two": "abbbbbc", "three": "abccccc"}  # only the context identifies the group
    rows = [("".join(rng.choice(list(letters), 70)), group) for group, letters in alphabets.items() for _ in range(40)]
    pd.DataFrame(rows, columns=["text", "group"]).to_json("mine.jsonl", orient="records", lines=True)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["remove_language.py", "mine.jsonl", "--steps", "100", "--remove", "two"])
    runpy.run_module("remove_language", run_name="__main__")
    assert "reads 'two'" in capsys.readouterr().out
    table = pd.read_csv("results/language/language.csv").query("anchored and dose == 1").set_index("group")
    assert table["rise"]["two"] > max(0.1, 3 * table["rise"].drop("two").max())
