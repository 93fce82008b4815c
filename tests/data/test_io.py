import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pytest

from hf_rlhf_trainers import DataError
from hf_rlhf_trainers.data.columns import ColumnMapping
from hf_rlhf_trainers.data.formats import read_record
from hf_rlhf_trainers.data.io import json_rows
from hf_rlhf_trainers.data.options import DataOptions
from hf_rlhf_trainers.data.sources import open_source

from ..samples import say

ROWS = [
    {"prompt": "NA", "completion": "null"},
    {"prompt": "007", "completion": "2024-01-01"},
    {"prompt": 'a "café"; or, not', "completion": " two\nlines – €5\t"},
    {"prompt": "1e5", "completion": ""},
]


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def source(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_source(name, "unused", DataOptions(**options))


def read(name, content, **options):
    return [options.get("columns", ColumnMapping())(row) for row in source(name, content, **options)]


CLEAN = {
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "a.jsonl": lines(),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
}
SAVED_AS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 LE unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE unmarked": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: ("\n \n" + text + "\n\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "other case": lambda text: text.replace("prompt", "Prompt").replace("completion", "COMPLETION").encode(),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_gives_the_same_rows_however_it_was_saved(name, how):
    assert read(name + ".gz" * (how == "gzip"), SAVED_AS[how](CLEAN[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", table(delimiter=";")),
        ("a.csv", "sep=;\n" + table(delimiter=";")),
        ("a.csv", "Prompts, exported today\n,\n" + table(quoting=csv.QUOTE_ALL)),
        ("a.csv", table(ROWS[:2]) + ",\n\n" + table(ROWS[2:])),
        ("a.csv", table([{"": 0, **row, " ": ""} for row in ROWS])),
        ("a [1].txt", table(delimiter="\t")),
        ("a.json", lines()),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", lines(ROWS[:2]) + "\n\ufeff" + lines(ROWS[2:])),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
    ],
)
def test_other_shapes_of_the_same_table(name, content):
    assert read(name, content) == ROWS


def test_an_array_is_read_across_chunk_boundaries(monkeypatch):
    rows = [{"prompt": "é" * size, "margin": 1.25, "ok": True} for size in range(40)]
    monkeypatch.setattr(json_rows, "CHUNK", 7)
    opened = source("a.json", json.dumps(rows, indent=1))
    assert (list(opened), opened.place(39)) == (rows, "a.json, row 40 (line 197)")


@pytest.mark.parametrize("gzipped", [False, True])
def test_parquet(gzipped):
    datasets.Dataset.from_list(ROWS).to_parquet("plain.parquet")
    content = Path("plain.parquet").read_bytes()
    assert read(*(("a[1].parquet.gz", gzip.compress(content)) if gzipped else ("a[1].parquet", content))) == ROWS


def test_cells_that_other_readers_trip_on():
    assert read("a.tsv", 'prompt\tcompletion\n"Hi," she said\t"5\n') == [
        {"prompt": '"Hi," she said', "completion": '"5'}
    ]
    assert read("a.csv", 'text\none, two\n"a, ""b"""\n') == [{"text": "one, two"}, {"text": 'a, "b"'}]
    limit = csv.field_size_limit()
    assert read("a.csv", f"text\n{'a' * 200_000}\n") == [{"text": "a" * 200_000}]
    assert csv.field_size_limit() == limit


def test_messages_in_a_cell_are_messages_and_other_json_is_text():
    turns = [say("user", "it's"), say("assistant", "b")]
    cells = [json.dumps(turns), repr(turns), repr(turns).replace("}, {", "}\n {"), '{"value": 3}', '["a", "b"]']
    found = [row["chosen"] for row in read("a.csv", table([{"chosen": cell, "id": 1} for cell in cells]))]
    assert found == [turns, turns, turns, '{"value": 3}', '["a", "b"]']


def test_a_mapping_finds_the_header_below_a_title(notices):
    content = "Maths;2024\n" + table(header=["Question", "Answer"], delimiter=";")
    assert read("a.csv", content, columns=ColumnMapping.parse("prompt=question,completion=answer")) == ROWS
    assert notices() == ["a.csv: taking line 2 as the header, and skipping what is above it."]


CODE_PAGES = {
    "cp1250": "Tegnap este a szokásosnál előbb mentünk haza, mert erősen esett az eső és hűvös volt az idő.",
    "cp1251": "Вчера вечером мы пошли домой раньше, чем обычно, потому что начался сильный дождь и стало холодно.",
    "cp1252": "Hier soir, nous sommes rentrés plus tôt à la maison; Größe, niño, ação, l’été «déjà» créée.",
    "cp1253": "Χθες το βράδυ πήγαμε σπίτι νωρίτερα από το συνηθισμένο, επειδή άρχισε να βρέχει πολύ δυνατά.",
    "cp1254": "Dün akşam şiddetli yağmur başladığı için eve her zamankinden daha erken gittik, hava çok soğuktu.",
    "cp932": "昨日の夜は雨が強く降り始めたので、いつもより早く家に帰りました。とても寒かったです。",
    "gbk": "昨天晚上因为下起了大雨，我们比平时更早回家了。天气很冷，所以大家都没有出门。",
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_a_code_page_is_read_rightly_with_a_notice(encoding, notices):
    rows = [{"prompt": CODE_PAGES[encoding], "completion": "ok"}]
    content = table(rows).encode(encoding)
    assert read("a.csv", content, data_encoding=encoding) == rows
    assert not notices()
    assert read("a.csv", content) == rows
    assert "it is not UTF-8, so it is read as" in notices()[0]


@pytest.mark.parametrize(
    "text", ["Café, naïve", "It’s “fine” – £5", "5 × 3 = 15°", "Não há informação", "Søren på ærø"]
)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_a_few_letters_late_in_a_file_as_excel_and_notepad_save_it(text, encoding):
    rows = [*[{"prompt": "a" * 100, "completion": "b"}] * 700, {"prompt": text, "completion": "b"}]
    assert read("a.csv", table(rows, lineterminator="\r\n").encode(encoding)) == rows


def zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", content)
        archive.writestr("__MACOSX/._a.csv", b"\0")
    return packed.getvalue()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped}
PACKERS["zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_refused(suffix):
    packed = PACKERS[suffix](table().encode())
    assert read(f"a.csv.{suffix}", packed) == ROWS
    with pytest.raises(DataError, match=rf"a\.csv\.{suffix}: the \w+ file is damaged or incomplete"):
        read(f"a.csv.{suffix}", packed[:-9])


def test_a_workbooks_sheets_with_a_header_are_tables(notices):
    book = openpyxl.Workbook()
    book.active.append(["Made for a test"])
    sheet = book.create_sheet("Rows")
    typed = [["a date", datetime.date(2024, 1, 1)], [], ["a number", 42], ["a share", 0.5], ["nothing"], ["a", "=A1"]]
    for row in [["Prompt", "Completion"], *(list(row.values()) for row in ROWS), *typed]:
        sheet.append(row)
    book.save(saved := io.BytesIO())
    found = read("a.xlsx", saved.getvalue())
    assert (found[:4], [row["completion"] for row in found[4:]]) == (ROWS, ["2024-01-01", "42", "0.5", "", "=A1"])
    assert "Sheet" in notices()[0]


@pytest.mark.parametrize(
    "text", ["One, two.\n\n[Chapter 2]\nText\n007\n", "[Chapter 1]\nOne;\ttwo.\n", "History\nOne, two.\n"]
)
def test_plain_text_has_a_row_for_each_line(text, notices):
    assert read("a.txt", text) == [{"text": line} for line in text.split("\n") if line]
    assert "each line is read as a `text`" in notices()[0]


@pytest.mark.parametrize("options", [{}, {"indent": 2}])
def test_json_as_pandas_writes_it_by_default(options):
    frame = datasets.Dataset.from_list(ROWS * 3).to_pandas()[::-1]
    assert read("a.json", frame.to_json(**options)) == (ROWS * 3)[::-1]


def test_lists_as_to_csv_writes_them_are_the_lists():
    calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in ({"a": "b"}, {"c": "d"})]
    turns = [say("user", 'it\'s "a"\n', tool_calls=None), say("assistant", "", tool_calls=calls)]
    row = {"prompt": turns[:1], "responses": ["a b", "c's " * 40, "d"], "scores": [1.0, 0.5, -2.0], "messages": turns}
    datasets.Dataset.from_list([row]).to_csv("a.csv")
    (found,) = open_source("a.csv", "", DataOptions())
    assert [read_record(found, ranking) for ranking in (True, False)] == [
        read_record(row, True),
        read_record(row, False),
    ]


@pytest.mark.parametrize(
    ("name", "content", "place", "error"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": b}\n{"text": "c"}', "row 2 (line 3)", "found 'b}'; expected JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}\n{"text": "c"}', "row 2", "'text' appears twice"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000 + '\n{"text": "c"}', "row 2", "nested too deeply"),
        ("a.jsonl", '{"text": "a"}\n' + "x" * 10_000_001 + '\n{"text": "c"}', "row 2", "limit of 10,000,000"),
        ("a.csv", 'text,id\n"a\nb",1\nb,c,2\nc,3', "row 2 (line 4)", "found 3 cells, ['b', 'c', '2']; expected 2"),
        ("a.csv", "text,id\na,1\nb\nc,3", "row 2 (line 3)", "found 1 cells"),
    ],
    ids=range(6),
)
def test_a_row_that_cannot_be_parsed_spoils_no_other(name, content, place, error):
    opened = source(name, content)
    _, bad, last = opened
    assert (opened.place(1), last["text"]) == (f"{name}, {place}", "c")
    assert error in str(bad)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "a.jsonl: it has no rows"),
        ("a.json", "[]", "it has no rows"),
        ("a.csv", "", "it has no rows"),
        ("a.csv", "prompt,completion\n", "it has no rows"),
        ("a.csv", "question;answer\na;b\n", r"found the header \['question', 'answer'\].*set `columns`"),
        ("a.csv", "text,text\na,b\n", "has 'text' twice"),
        ("a.csv", 'text,id\na,1\n"b,2\nc,3\n', "a.csv, line 3: a quoted cell is not closed"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json, line 3: found"),
        ("a.json", '[\n{"text": "a"},\n', "ends before the array does"),
        ("a.json", '[{"text": "' + "a" * 12_000_000, "limit of 10,000,000"),
        ("a.jsonl.gz", gzip.compress(lines().encode())[:-9], "gzip file is damaged or incomplete"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("a.csv", b"\xd0\xcf\x11\xe0", "workbook"),
        ("a.txt", "question\tanswer\na\tb\n", "found the header"),
        ("a.csv", "text" + ",a" * 100_000, "100,001 columns; the limit is 4,096"),
        ("a.pkl", b"\x80\x04", "expected a file name that ends in"),
    ],
    ids=range(16),
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message):
    with pytest.raises(DataError, match=message):
        source(name, content)


def test_the_cache_follows_the_content_and_not_the_size_or_time():
    first, times = source("a.jsonl", '{"text": "a"}'), Path("a.jsonl").stat()
    assert source("copy.jsonl", '{"text": "a"}').rows.table.cache_files == first.rows.table.cache_files
    Path("a.jsonl").write_text('{"text": "b"}')
    os.utime("a.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list(open_source("a.jsonl", "unused", DataOptions())) == [{"text": "b"}]


def test_a_cell_that_is_a_columns_name_does_not_make_its_row_the_header():
    with pytest.raises(DataError, match=r"found the header \['question', 'answer'\]"):
        source("a.csv", "question,answer\nq1,a1\ntext,foo\nq3,a3\n")


def test_quotation_marks_in_a_tsv_file_join_no_rows_and_are_not_dropped_in_silence(notices):
    with pytest.raises(
        DataError, match=r"1 rows if the quotation mark in .* starts a quoted cell, and 3 if it is ordinary text"
    ):
        source("a.tsv", 'id\ttext\n1\t"open\n2\ta\n3\t5"\n')
    assert read("a.tsv", 'id\ttext\n1\t"Hi"\n') == [{"id": "1", "text": "Hi"}]
    assert "read as quoting and removed" in notices()[0]
