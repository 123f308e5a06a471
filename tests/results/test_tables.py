import gzip
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.results.errors import InputError
from roofcal.results.readers import tables
from roofcal.results.readers.cells import to_number
from roofcal.results.readers.tables import Table

COLUMNS = {"gpu": ["card"], "tokens": [], "ttft_ms": []}
CLEAN = "gpu,tokens,ttft_ms\nh100,1024,12.5\nb200,64,1.125\n"
EXPECTED = [("h100", 1024, 12.5), ("b200", 64, 1.125)]


def saved(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(tmp_path, content):
    table = Table(saved(tmp_path, content), COLUMNS, required=["gpu"])
    return [(row.text("gpu"), row.count("tokens"), row.number("ttft_ms")) for row in table]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        ("Mesures d'été\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", ",,\n,,,,\n"),
        "sep=;\nCard;Tokens;TTFT (ms)\nh100;1.024;12,5\nb200;64;1,125",
        "Results by gpu, March\n\n" + CLEAN + "# the end\n",
        'gpu, tokens, ttft_ms\n h100 , "1,024", 12.5\nb200,64.0,1.125e0\n',
        "gpu,tokens,ttft_ms\nh100,1\u202f024,12.5\ngpu,tokens,ttft_ms\nb200,64,1.125\n",
        "| gpu | tokens | ttft_ms |\n|---|--:|--:|\n| h100 | 1024 | 12.5 |\n| b200 | 64 | 1.125 |\n",
        "gpu   tokens ttft_ms\nh100  1024   12.5\nb200  64     1.125\n",
        '{"gpu":"h100","tokens":1024,"ttft_ms":12.5}\n\n{"GPU":"b200","ttft_ms":1.125,"tokens":"64"}\n',
        json.dumps([dict(zip(COLUMNS, row, strict=True)) for row in EXPECTED], indent=2),
        f"```csv\n{CLEAN}```\n",
        '```jsonl\n{"gpu":"h100","tokens":1024,"ttft_ms":12.5}\n{"gpu":"b200","tokens":64,"ttft_ms":1.125}\n```',
    ],
    ids=range(18),
)
def test_every_way_of_saving_reads_the_same(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", r"no column named gpu \(found: a, b\)"),
        ("gpu,GPU\nh100,b200\n", "line 1: two columns"),
        ("title\n" + CLEAN + "\nh200,1,fast\n", "line 6: ttft_ms 'fast' is not a number"),
        (CLEAN + "h200,1,024,3\n", "line 4: 4 cells under 3 columns"),
        (CLEAN + "h200,1.5,3\n", "line 4: tokens '1.5' is not a whole number"),
        (CLEAN + "h200,1,1e999\n", "line 4.*too large"),
        ("tokens,gpu\n#DIV/0!,h100\n", "line 2: tokens '#DIV/0!' is not a number"),
        (CLEAN + "h200,1,inf\n", "line 4.*not a number"),
        ("gpu;ttft_ms\nh100;1.250\n", "line 2.*could be 1250 or 1.25"),
        ('gpu,tokens,ttft_ms\n"h100,1,2\nb200,3,4\n', "line 2: a quote is not closed"),
        ('{"gpu":"a"}\n{"gpu":\n', "line 2, column 8: not valid JSON"),
        ('{"gpu":"a"}\n7\n', "line 2: 7 is not a JSON object"),
        (b"PK\x03\x04rest", "Save the sheet as CSV"),
    ],
)
def test_a_bad_table_is_refused_with_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl.gz", "t.parquet"])
def test_gzip_and_parquet_read_the_same_and_are_refused_when_cut(tmp_path, name):
    frame, path = pd.DataFrame(EXPECTED, columns=list(COLUMNS)), tmp_path / name
    text = CLEAN if "csv" in name else frame.to_json(orient="records", lines=True)
    path.write_bytes(frame.to_parquet() if "parquet" in name else gzip.compress(text.encode()))
    assert [(row.text("gpu"), row.count("tokens"), row.number("ttft_ms")) for row in Table(path, COLUMNS)] == EXPECTED
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="cannot read"):
        list(Table(path, COLUMNS))


def test_a_key_that_appears_late_is_read(tmp_path):
    assert read(tmp_path, '{"gpu":"a"}\n' * 1500 + '{"gpu":"b","tokens":7}')[-1] == ("b", 7, None)


@pytest.mark.parametrize(("rows", "line"), [(0, 2), (1, 3), (10_000, 10_002)])
@pytest.mark.parametrize("extra", [1, 9, 30])
def test_extra_cells_are_refused_wherever_they_fall(tmp_path, rows, line, extra):
    with pytest.raises(InputError, match=f"line {line}: .*cells"):
        read(tmp_path, "gpu,tokens\n" + "a,1\n" * rows + "b,2" + ",3" * extra + "\n")


def test_lines_are_counted_through_cells_with_line_breaks(tmp_path):
    with pytest.raises(InputError, match="line 5: tokens 'x'"):
        read(tmp_path, 'gpu,tokens\n"a\nb",1\n\nc,x\n')


def test_the_usual_spellings_of_nothing_are_empty(tmp_path):
    assert read(tmp_path, "gpu,tokens,ttft_ms\nh100,N/A,-\nb200\n") == [("h100", None, None), ("b200", None, None)]


def test_limits_are_stated(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="over 1 rows"):
        list(Table(saved(tmp_path, CLEAN), COLUMNS, max_rows=1))
    monkeypatch.setattr(tables, "MAX_LINE_CHARS", 30)
    with pytest.raises(InputError, match="line 4: over the limit of 30 characters"):
        read(tmp_path, CLEAN + "x" * 100)


def instants(tmp_path, cells):
    path = saved(tmp_path, "time\n" + "".join(f'"{cell}"\n' for cell in cells))
    return [row.instant("time") for row in Table(path, {"time": []})]


@pytest.mark.parametrize(
    "cell",
    [
        "2023-11-16 18:15:46",
        "2023-11-16T19:15:46+01:00",
        "2023-11-16 18:15:46 UTC",
        "2023/11/16 18:15:46",
        "16/11/2023 18:15:46",
        "16.11.2023 18:15:46",
        "11/16/2023 6:15:46 PM",
        "Nov 16, 2023 18:15:46",
    ],
)
def test_dates(tmp_path, cell):
    assert instants(tmp_path, [cell]) == [(1_700_158_546, True)]  # date -ud "2023-11-16 18:15:46" +%s


def test_the_order_of_day_and_month_comes_from_the_column_or_is_refused(tmp_path):
    (first, _), (second, _) = instants(tmp_path, ["12/02/2024 00:00:00", "13/02/2024 00:00:00"])
    assert second - first == 86_400
    with pytest.raises(InputError, match="day or the month"):
        instants(tmp_path, ["01/02/2024 00:00:00", "02/02/2024 00:00:00"])


@pytest.mark.parametrize("cell", ["15:46.7", "May", "soon"])
def test_a_part_of_a_time_is_refused(tmp_path, cell):
    with pytest.raises(InputError, match="not a time"):
        instants(tmp_path, [cell])


def test_bare_numbers_are_not_dates(tmp_path):
    assert instants(tmp_path, ["1.5", "1e-3", "1:00:02"]) == [(1.5, False), (0.001, False), (3602, True)]


@given(st.integers(-(10**12), 10**12), st.integers(0, 5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_locale(digits, decimals, marks):
    value = digits / 10**decimals
    text = f"{value:,.{decimals}f}".translate(str.maketrans(",.", marks))
    assert to_number(text, lambda: marks[1]) == value


@given(st.text('gpu,;"\n\r\t1.{}[]:#\0é', max_size=40))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    try:
        rows = read(tmp_path_factory.getbasetemp(), "gpu,tokens\n" + text)
    except InputError:
        return
    assert len(rows) <= text.count("\n") + text.count("\r") + 1


def test_a_large_utf16_table_that_was_cut_in_a_character_is_refused(tmp_path):
    with pytest.raises(InputError, match="is damaged"):
        read(tmp_path, ("gpu,tokens\n" + "h100,1\n" * 100_000).encode("utf-16")[:-1])
