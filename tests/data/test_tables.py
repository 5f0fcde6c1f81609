import csv
import gzip
import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbal.cli import main
from flowbal.errors import InputError
from flowbal.tasks.cells import cell_text
from flowbal.tasks.tables import read_rows, read_table

ROWS = [{"problem": 'Café: 1, 2; "3"?', "answer": "025"}, {"problem": "a\nb", "answer": "NA"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


SAME_ROWS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "LOUD.JSONL": LINES,
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\r\n\r\n"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "wide.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: {str(i): row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "plain.csv": as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "pipes.csv": as_csv(ROWS, delimiter="|", quoting=csv.QUOTE_ALL),
    "marked.csv": as_csv(ROWS).encode("utf-8-sig"),
    "wide.csv": as_csv(ROWS).encode("utf-16"),
    "excel.csv": as_csv(ROWS).encode("cp1252"),
    "titled.csv": "sep=,\nMy problems, part 1,\nProblem\n,\n" + as_csv(ROWS) + ",\n\n",
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    "padded.csv": 'problem, answer\n"Café: 1, 2; ""3""?", 025\n"a\nb", "NA"\n',
    "indexed.csv": as_csv([{"": index, **row} for index, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_layout_gives_the_same_rows(write, name):
    assert read_rows(write(SAME_ROWS[name], name)) == ROWS


def test_json_values_keep_their_spelling(write):
    written = ["1.50", "9007199254740993", "1e400", "0.1234567890123456789012", "4.5e33", '"025"', '"None"', '""']
    rows = read_rows(write("".join(f'{{"answer": {value}}}\n' for value in written)))
    for copy in (rows, pickle.loads(pickle.dumps(rows))):
        assert [cell_text(row["answer"]) for row in copy] == [value.strip('"') for value in written]


@given(
    cells=st.lists(st.text() | st.sampled_from(["025", "1.50", "NA", "\f", "\u2028", "\u22124", "\r"]), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_text_survives(tmp_path_factory, cells, delimiter):
    rows = [{"response": cell, "answer": "1"} for cell in cells]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, text in {"any.csv": as_csv(rows, delimiter=delimiter), "any.jsonl": lines}.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(text.encode())
        assert read_rows(path) == rows


def test_a_megabyte_fits_in_a_cell(write):
    rows = [{"response": "x" * 2**20, "answer": ""}]
    assert read_rows(write(as_csv(rows), "long.csv")) == read_rows(write(rows)) == rows


def test_parquet_floats_read_as_they_were_meant(tmp_path):
    pq.write_table(pa.table({"answer": pa.array([0.1, 70, None, float("nan")], "float32")}), tmp_path / "a.parquet")
    assert [cell_text(row["answer"]) for row in read_rows(tmp_path / "a.parquet")] == ["0.1", "70", "", ""]


def test_rows_by_id_and_a_single_row(write):
    assert read_rows(write(json.dumps({"first": ROWS[0]}))) == [{"id": "first", **ROWS[0]}]
    row = {"prompt": [{"role": "user", "content": "q"}], "answer": ["1"]}
    assert read_rows(write([row])) == [row]


def test_a_split_is_chosen_or_refused(write):
    path = str(write(SAME_ROWS["splits.json"], "splits.json"))
    assert list(read_table(path, split="test")) == ROWS[:1]
    with pytest.raises(InputError, match="no split 'dev'; set split to one of: test, train"):
        list(read_table(path, split="dev"))
    with pytest.raises(InputError, match="has no splits"):
        list(read_table(str(write(LINES)), split="test"))


def test_a_decimal_comma_is_pointed_out(write, capsys):
    assert main(["data", str(write("problem;answer\nq;1\nr;2,5\n", "de.csv"))]) == 0
    assert "line 3: '2,5' is kept as written" in capsys.readouterr().err


BAD_FILES = {
    "empty.jsonl": ("", "no rows"),
    "empty.json": ("[]", "no rows"),
    "empty.csv": ("", "no rows"),
    "header.csv": ("problem,answer\n", "no rows"),
    "empty.parquet": ("", "cannot read it as parquet"),
    "cut.parquet": ("PAR1 and no more", "cannot read it as parquet"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot read it as json"),
    "cut.jsonl": (LINES + '{"problem": "q"\n' + LINES, "broken JSON on line 3"),
    "broken.json": ('[\n{"a": 1},\n{"a": }\n]', "broken JSON on line 3"),
    "deep.json": ("[" * 200_000, "nested too deeply"),
    "strings.json": ('["q", "r"]', "row 1 is not a JSON object"),
    "latin.jsonl": (LINES.encode("cp1252"), "save it as UTF-8"),
    "chinese.csv": ("problem,answer\n求所有正整数的和,1\n".encode("gbk"), "save it as UTF-8"),
    "unquoted.csv": ("title\nproblem,answer\nq,1\nAdd 1, 2,3\n", "line 4: 3 cells under 2 names"),
    "unclosed.csv": ('problem,answer\n"q,1\nr,2\n', "broken CSV on line 2"),
    "twice.csv": ("problem,answer,answer\nq,1,2\n", "two columns are named 'answer'"),
    "sheet.xlsx": ("PK", "unknown format"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(write, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_rows(write(content, name))
