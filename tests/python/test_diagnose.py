import csv
import io
import json
from pathlib import Path

import pytest
from command_line import kernelwright

NCU = (Path(__file__).parents[1] / "judge/recorded/ncu.csv").read_text()
NCU_ROWS = list(csv.reader(line for line in NCU.splitlines() if line.startswith('"')))
MSPROF = "Name,Accelerator Core,Duration(us),Block Dim,aiv_vec_ratio,aiv_mte2_ratio\nadd,AI_VECTOR_CORE,{},40,{},{}\n"


@pytest.fixture
def diagnose(tmp_path):
    def run(content):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        done = kernelwright("diagnose", tmp_path / "in.csv", "--json")
        return done.returncode, json.loads(done.stdout)

    return run


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def test_ncus_table_gives_the_same_findings_however_it_was_saved(diagnose):
    header, *rows = NCU_ROWS
    german = [header] + [[*row[:-1], row[-1].translate(str.maketrans(",.", ".,"))] for row in rows]
    metrics = sorted({row[-3] for row in rows})
    raw = {(row[0], row[4]): {it[-3]: it[-1] for it in rows if it[0] == row[0]} for row in rows}
    wide = [["ID", "Kernel Name", *metrics], *([*key, *map(values.get, metrics)] for key, values in raw.items())]
    status, found = diagnose(NCU)
    assert (status, len(found["diagnosis"])) == (0, 3)
    for text in (
        "\ufeff" + saved(NCU_ROWS),
        saved(german, quoting=csv.QUOTE_ALL),
        "A title;;\r" + saved(german, delimiter=";", lineterminator="\r"),
        saved([header, *sorted(rows, key=lambda row: row[-3])], delimiter="\t"),
        saved(wide),
    ):
        assert diagnose(text) == (0, found)


def test_a_log_gives_the_same_findings_from_any_terminal(diagnose):
    log = (Path(__file__).parents[1] / "judge/recorded/sanitizer.txt").read_text()
    assert diagnose(log.replace("\n", " \r").replace("Invalid ", "\x1b[31mInvalid\x1b[0m\u00a0")) == diagnose(log)
    assert "illegal_address" in str(diagnose(log))


def test_msprofs_numbers_as_spreadsheets_format_them(diagnose):
    status, found = diagnose(MSPROF.format(1876.5, 0.1, 0.781))
    assert status == 0 and "aiv_mte2_ratio 0.78" in found["diagnosis"][0]["evidence"]
    for numbers in (('"1,876.50"', "10%", "78.1%"), ('"1.876,5"', '"0,1"', '"78,1 %"'), ("1.8765E+03", 0.1, 0.781)):
        assert diagnose(MSPROF.format(*numbers)) == (0, found)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (NCU.encode("utf-16"), "UTF-16"),
        (b"PK\3\4\0", "save a workbook as CSV"),
        ("a,b\n1,2\n", "no header"),
        (NCU[:-3], "cut off"),
        ("ID,Kernel Name,Metric Name,Metric Value\n0,k,Duration,5\n", "--metrics gpu__time"),
        (MSPROF.format("#VALUE!", 0.1, 0.7), "line 2: '#VALUE!' in the column duration_us"),
        (MSPROF.format(9, "0,1", "0,7"), "line 2 has 8 cells"),
        (MSPROF.format(9, 0.1, '"0,7"'), "decimal comma"),
        (MSPROF.format('"1,876"', 0, 1), "1,876 on line 2 may have decimals or thousands"),
        (MSPROF.format(9, 10, 78), "a percentage needs its sign"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_read_is_an_error_with_its_cause(diagnose, content, cause):
    status, result = diagnose(content)
    assert status == 2 and cause in result["message"]
