import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from telecine import TelecineError
from telecine.evals.rows import read_rows


class Row(BaseModel):
    image_url: str
    note: str


texts = st.text('ab é,;\t|"\n', min_size=1).filter(lambda text: text == text.strip())


@given(
    rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    header=st.sampled_from([("image_url", "note"), ("Image URL", " NOTE "), ("image-url", "Note")]),
    above=st.sampled_from([[], [["My items, 2027"], []], [["", ""]]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_table_reads_the_same_however_it_is_saved(
    tmp_path_factory, rows, separator, line_end, header, above, encoding
):
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=line_end)
        writer.writerows([*above, header, [], *rows, ["", ""]])
    assert [(row.image_url, row.note) for row in read_rows(path, Row)] == rows


@pytest.mark.parametrize("text", ["{0}\n\n{0}\n", "[{0},\n{0}]"])
def test_json_as_lines_or_an_array(tmp_path, text):
    (path := tmp_path / "a.jsonl").write_text(
        text.format(json.dumps({"Image_URL": "u", "note": "n"}))
    )
    assert read_rows(path, Row) == [Row(image_url="u", note="n")] * 2


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "image_url;other\nu;n\n", "no column note"),
        ("a.csv", "image_url,note\nu,one, two\n", "line 2: more cells than the header"),
        ("a.csv", 'image_url,note\nu,"never closed\nv,n\n', "unexpected end of data"),
        ("a.csv", "image_url,note\nu,n\nv,\n", "line 3: note"),
        ("a.csv", "image_url,note,Note\nu,n,m\n", "column note 2 times"),
        ("a.csv", "image_url,note\n", "no rows"),
        ("a.jsonl", '{"image_url": "u", "note": "n"}\n{"image', "line 2 is not JSON"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)
def test_a_faulty_table_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(TelecineError, match=cause):
        read_rows(tmp_path / name, Row)
