import numpy as np
import pandas as pd
import pytest

from cwtorch.errors import InputError
from cwtorch.io import tables

PLAIN = "id,arm,dose\n007,None,1.5\n008,b,\n009,b,1200.25\n"
SAVED = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "tabs": PLAIN.replace(",", "\t"),
    "decimal commas": "id;arm;dose\n007;None;1,5\n008;b;NA\n009;b;1.200,25\n",
    "thousands": 'id,arm,dose\n007,None,1.5\n008,b,#N/A\n009,b,"1,200.25"\n',
    "Markdown fence": f"```csv\n{PLAIN}```\n",
    "sep line": "sep=;\n" + PLAIN.replace(",", ";"),
    "padding": ' ID , Arm,DOSE ,\n 007, "None", 1.5,\n,,,\n008,b\n   \n009,b,"1200.25"  \n\n',
    "totals": PLAIN + "Total:,,1201.75\nAverage,,600.9\n",
    "titles": "Trial 7; final,,\nExported,today\n\n" + PLAIN,
}


def write(folder, text, name="table.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def assert_is_the_plain_table(table):
    assert tables.column(table, "id").tolist() == ["007", "008", "009"]
    assert tables.column(table, "arm").tolist() == ["None", "b", "b"]
    assert not tables.missing(tables.column(table, "arm")).any()
    np.testing.assert_equal(tables.numbers(table, "dose"), [1.5, np.nan, 1200.25])


@pytest.mark.parametrize("columns", [(), ("arm", "dose")])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_one_table(tmp_path, form, columns):
    table = tables.read_table(write(tmp_path, SAVED[form]), columns)
    assert table.shape == (3, 3)
    assert_is_the_plain_table(table)


def test_a_long_table_keeps_its_cells_and_their_lines(tmp_path):
    table = tables.read_table(write(tmp_path, "a,b,c\n" + "".join(f"{k} ,x,{k}\n\n{-k},y\n" for k in range(4000))))
    assert table.index.tolist() == [3 * k + line for k in range(4000) for line in (2, 4)]
    assert table.to_numpy().tolist() == [
        row for k in range(4000) for row in ([f"{k}", "x", f"{k}"], [f"{-k}", "y", ""])
    ]


def test_parquet_and_json_lines(tmp_path):
    arm = pd.Categorical(["None", "b", "b"], ["b", "None"], ordered=True)
    frame = pd.DataFrame({"id": ["007", "008", "009"], "arm": arm, "dose": [1.5, None, 1200.25]})
    frame.set_index("id").to_parquet(tmp_path / "t.PARQUET")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    assert_is_the_plain_table(tables.read_table(tmp_path / "t.jsonl"))
    table = tables.read_table(tmp_path / "t.PARQUET")
    assert_is_the_plain_table(table)
    assert table.attrs["levels"] == {"arm": ["b", "None"]}


@pytest.mark.parametrize(
    ("text", "value"),
    [("x,y\n1.234,a\n", 1.234), ("x;y\n1.234;0,5\n", 1234), ("x;y\n1,234;0,5\n", 1.234), ("x\n−2e1\n", -20)],
)
def test_the_table_settles_a_doubtful_mark(tmp_path, text, value):
    assert tables.numbers(tables.read_table(write(tmp_path, text)), "x").tolist() == [value]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "x,y\n", "no rows"),
        ("t.csv", "a,b\n1,2\n", "no column 'x'. Its columns are 'a', 'b'"),
        ("t.csv", "x,x\n1,2\n", "2 columns named 'x'"),
        ("t.csv", "x,y\n1,2\n1,2,3\n", "line 3: 3 cells under a header of 2"),
        ("t.csv", 'x,y\n1,2\n1,"2\n3,4\n', "line 3.*quotation"),
        ("t.csv", "x,y\n1,é\n".encode("latin-1"), "not UTF-8"),
        ("t.csv", "x,y\n1,2\n\n5 mg,2\ninf,1\n", r"column 'x'.*rows 4 \('5 mg'\), 5 \('inf'\)"),
        ("t.csv", "x;y\n1,234;a\n", "decimals or thousands"),
        ("t.csv", "x;y\n1,5;a\n2.5;a\n", "row 2 .*one decimal mark"),
        ("t.jsonl", '{"x": 1}\n[1]\n', "line 2: not an object"),
        ("t.jsonl", '{"x": 1\n', "line 1: not JSON"),
        ("t.parquet", "x,y\n1,2\n", "not Parquet"),
        ("t.xlsx", "PK", "Save the sheet as CSV"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        tables.numbers(tables.read_table(write(tmp_path, text, name), ["x"]), "x")


def test_public_tables(data):
    wines = tables.read_table(data / "tables/winequality-red.csv")
    expected = pd.read_csv(data / "tables/winequality-red.csv", sep=";")
    for name in expected:
        np.testing.assert_allclose(tables.numbers(wines, name), expected[name], rtol=1e-14)
    assert tables.missing(tables.read_table(data / "tables/penguins.csv")["sex"]).sum() == 11


@pytest.mark.parametrize("rows", ["Partial,1\nNone,2\nTotal,9", "Total,1\nPartial,2\nTotal,3"])
def test_a_level_named_total_is_a_row(tmp_path, rows):
    (tmp_path / "table.csv").write_text(f"resection,days\n{rows}")
    assert len(tables.read_table(tmp_path / "table.csv")) == 3
