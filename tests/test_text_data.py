"""The text task's file: the forms that it is saved in, its split, and `sca init`."""

import csv
import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_support import create_texts, load_experiment

from sca import ScaError
from sca.cli.main import main
from sca.report.spreadsheets import escape_formulas, unescape_formulas
from sca.settings.config import load_config
from sca.tasks.generic.data import load_examples
from sca.tasks.text import data
from sca.tasks.text.settings import sources

TEXTS = create_texts()


def load_file(name="texts.csv", **task):
    return load_examples(load_experiment(task={"data_file": name, **task}).recipe.task)


def write_with_blank_rows(path):
    rows = TEXTS.to_csv(index=False, header=False, lineterminator="\r\n")
    path.write_text(f"\ufeff\nText, GROUP\n,\n\n{rows}\n", encoding="utf-8", newline="")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.CSV", write_with_blank_rows),
        ("a.csv", lambda path: TEXTS.to_csv(path, sep=";", columns=["group", "text"])),
        ("a.tsv", lambda path: TEXTS.to_csv(path, sep="\t", index=False, quoting=csv.QUOTE_ALL)),
        ("a.jsonl", lambda path: path.write_text("\ufeff" + TEXTS.to_json(orient="records", lines=True) + "\n")),
        ("a.parquet", lambda path: TEXTS.astype({"group": "category"}).to_parquet(path)),
    ],
)
def test_every_form_of_a_file_gives_the_same_split(name, write):
    TEXTS.to_csv("texts.csv", index=False)
    write(Path(name))
    expected, actual = (load_file(file).to_numpy().tolist() for file in ("texts.csv", name))
    assert actual == expected
    assert sorted(row[:2] for row in actual) == sorted(TEXTS.to_numpy().tolist())


def test_columns_have_any_names_and_groups_may_be_numbers():
    rows = [{"body": f"text {index}", "label": index % 2} for index in range(40)]
    pd.DataFrame([*rows, {}], dtype=object).to_json("a.jsonl", orient="records", lines=True)
    examples = load_file("a.jsonl", text_column="Body", group_column="label", concept="1")
    assert examples["group"].value_counts().to_dict() == {"0": 20, "1": 20}


@given(st.lists(st.text(",;\t|\"'\n \\#é0"), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_that_a_csv_writer_saves_is_read_back(texts, separator):
    texts = [f"a{text}z" for text in texts]
    with Path("any.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "group"), *((text, "NA") for text in texts)])
    table = data.read_texts(Path("any.csv"))
    assert table["text"].tolist() == texts
    assert set(table["group"]) == {"NA"}


def test_duplicates_and_empty_texts_are_in_no_split():
    copies = TEXTS.assign(text=" " + TEXTS["text"].str.upper().str.replace(" ", " \u00a0"), group="food")
    pd.concat([TEXTS, TEXTS, copies, TEXTS.head(2).assign(text=" ")]).to_csv("texts.csv", index=False)
    examples = load_file()
    counts = examples["split"].value_counts().to_dict()
    assert counts == {"duplicate": 240, "empty": 2, "holdout": 12, "tuning": 12, "training": 96}
    used = examples[examples["split"].isin(["training", "tuning", "holdout"])]
    assert sorted(used["text"]) == sorted(TEXTS["text"])


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", b"", "a.csv cannot be read as CSV"),
        ("a.csv", b"group,text\nlaw,It held, on appeal, that\nfood,Whisk\n", "Expected 2 fields in line 2, saw 4"),
        ("a.tsv", b'text\tgroup\n"Stop\tlaw\nsay "when" now\tfood\n', "a.tsv is not valid CSV"),
        ("a.csv", b"body,group\na,law\n", "task.text_column: unknown column 'text'. Valid: body, group."),
        ("a.csv", b"text,Text,group\na,b,law\n", "expected one column called 'text', got 2"),
        ("a.csv", b"text,group\na,law\nb\n", "text number 2 of a.csv has no group"),
        ("a.csv", b"text,group\ncr\xe8me,food\n", "is not UTF-8"),
        ("a.csv", "text,group\na,law\n".encode("utf-16"), "is not UTF-8"),
        ("a.csv", b"text,group\na,law\nb,food\nc,Law\n", "the groups 'law' and 'Law' of a.csv differ only in letter"),
        ("a.csv", b"text,group\n", "expected 2 to 200 groups, got 0"),
        ("a.csv", b"text,group\na,laws\nb,food\n", "task.concept: unknown group 'law'. Did you mean 'laws'?"),
        ("a.csv", b"text,group\na,law\nb,law\nc,food\n", "20 distinct examples in each group, got 1 in 'food'"),
        ("a.jsonl", b'{"text": [{"role": "user"}], "group": "law"}\n', "expected text in the column 'text'"),
        ("a.jsonl", b'{"text": "a",\n', "a.jsonl cannot be read as JSONL"),
        ("a.parquet", b"text,group\n", "a.parquet cannot be read as PARQUET"),
        ("a.xlsx", b"", "expected a file whose name ends in one of .csv, .tsv, .jsonl, .parquet"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, contents, message):
    Path(name).write_bytes(contents)
    with pytest.raises(ScaError, match=re.escape(message)):
        load_file(name)


def test_a_file_past_a_limit_is_refused(monkeypatch):
    TEXTS.to_csv("a.csv", index=False)
    TEXTS.to_parquet("a.parquet")
    TEXTS.to_json("a.jsonl", orient="records", lines=True)
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        monkeypatch.setattr(data, "MAX_ROW_COUNT", len(TEXTS))
        assert len(data.read_texts(Path(name))) == len(TEXTS)
        monkeypatch.setattr(data, "MAX_ROW_COUNT", len(TEXTS) - 1)
        with pytest.raises(ScaError, match="more than the limit of 119 rows"):
            data.read_texts(Path(name))
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 100)
    with pytest.raises(ScaError, match="data_file: expected at most 100 bytes"):
        load_file("a.csv")


def test_a_directory_is_read_as_fortunes():
    for name in ("jokes", "es/refranes", "de/witze", "ascii-art", "jokes.dat"):
        Path("fortunes", name).parent.mkdir(exist_ok=True)
        Path("fortunes", name).write_text(f"one\n{name}\n\t\t-- Author\n%\ntwo {name}")
    table = data.read_texts(Path("fortunes"))
    assert table["text"].tolist()[::2] == ["one jokes", "one es/refranes", "one de/witze"]
    assert table["group"].tolist()[::2] == ["english", "spanish", "german"]
    with pytest.raises(ScaError, match="Install Debian's fortunes"):
        load_file("missing")


@given(st.lists(st.text("'=+-@\tab"), min_size=1))
def test_no_escaped_text_starts_a_formula_and_each_is_restored(texts):
    table = pd.DataFrame({"group": texts, "after": -1.0})
    escaped = escape_formulas(table)
    assert not escaped["group"].str.startswith(tuple("=+-@\t")).any()
    assert unescape_formulas(escaped).equals(table)


def test_init_writes_a_project_for_a_file(monkeypatch):
    concept = 'no: "2019-2020" #{a}'
    create_texts(200).replace({"law": concept}).rename(columns={"text": "body"}).to_parquet("my texts.parquet")
    main(["init", "study", "--data-file", "my texts.parquet", "--concept", concept, "--text-column", "body"])
    monkeypatch.chdir("study")
    experiment = load_config().get_experiment("mine")
    assert experiment.conditions["withheld"].recipe.task.withhold == (concept,)
    assert experiment.recipe.task.data_file == Path("../my texts.parquet")
    assert experiment.recipe.labels == 0.31  # 50 of 160 training texts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--concept law", "--concept needs --data-file"),
        ("--data-file texts.csv", "--data-file needs --concept"),
        ("--data-file texts.csv --concept lwa", "unknown group 'lwa'. Did you mean 'law'?"),
        ("--data-file other.csv --concept law", "Error: task.data_file: cannot read"),
        ("--data-file texts.csv --concept law --model .", "the directory . has no config.json"),
    ],
)
def test_init_writes_nothing_for_bad_arguments(arguments, message):
    TEXTS.to_csv("texts.csv", index=False)
    with pytest.raises(SystemExit, match=re.escape(message)):
        main(["init", "study", *arguments.split()])
    assert not Path("study").exists()
