"""A table gives its own rows or a refusal: never other rows."""

import csv

import numpy as np
import openpyxl
import pandas
import pytest
import torch

import shiftguard as sg
from shiftguard.data import open_data

from helpers import blobs


@pytest.fixture
def read(tmp_path):
    def rows(content, name="a.csv", modality="text", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        batches = open_data(sg.Data(tmp_path / name, **options), modality).batches(2)
        return [(row.item, row.label) for batch in batches for row in batch.rows()]

    return rows


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("body,kind\nhello,a\nText,b\nbye,a\n", {}),
        ("body,kind\n\nhello,a\n\nText,b\n\nbye,a\n", {}),
        ("body,label\nhello,a\nText,Label\nbye,a\n", {}),
        (",body\na,Text\nb,bye\n", {}),
        ("body\nhello\nText\nbye\n", {}),
        ("body\nhello\n\nText\nbye\n", {}),
        ("body\nhello\ntext, pictures\nwell, bye\n", {}),
        ("body;kind\nhello;a\ntext,more;b\nwell,bye;a\n", {}),
        ("Text,1\nhello,0\n", {}),
        ("text,1\nhello,0\n", {}),
        ("Text\ntext,label\nhello,0\n", {}),
        ("hello,1\nbye,2\nagain,3\n", {"input_column": 2}),
        ("hello,2\nbye,1\n", {"input_column": "2"}),
        ("1,hello\n2,bye\n", {"input_column": 2, "label_column": 1}),
    ],
)
def test_a_row_of_data_is_never_the_header(read, content, options):
    with pytest.raises(sg.ShiftguardError, match=r"header or a row of data.*--no-header"):
        read(content, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("text,label\nText,1\nbye,0\n", {}),
        ("Tickets,\n,\ntext,label\nText,1\nbye,0\n", {}),
        ("Tickets, May\n\ntext,label\nText,1\nbye,0\n", {}),
        ("Tickets, May\ntext,label\nText,1\nbye,0\n", {"skip_lines": 1}),
        (",0,1\n0,Text,1\n1,bye,0\n", {"input_column": 0, "label_column": 1}),
        ("1;Text\n\n0;bye\n", {"header": False, "input_column": 2, "label_column": 1}),
        (
            "May\nText\t1\nbye\t0",
            {"header": False, "skip_lines": 1, "input_column": 1, "label_column": 2},
        ),
    ],
)
def test_headers_that_are_clear_or_stated(read, content, options):
    assert read(content, **options) == [("Text", "1"), ("bye", "0")]


def test_excels_hint_and_a_nul_are_no_rows_or_errors(read):
    assert read("sep=,\ntext\nhello\0\n") == [("hello\0", None)]


def test_a_file_without_a_header_needs_one_separator_and_a_column(read):
    assert read("hello\nwell, bye\n", header=False) == [("hello", None), ("well, bye", None)]
    with pytest.raises(sg.ShiftguardError, match="its columns are '1', '2'"):
        read("hello,1\n", header=False)
    with pytest.raises(sg.ShiftguardError, match="separator"):
        read("well, hello;1\nwell, bye;0\n", header=False, input_column=1)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Great,1\nfine,0\nhe is 6 ft 2",1\n',
        'text,label\n"Great,good\nhe is 6 ft 2",bad\nfine,good\n',
        'text,label\n"Great,praise\nhe is 6 ft 2",small talk\nfine,other\n',
        'text,target\n"Great,sehr gut\nhe is 6 ft 2",er ist groß\n',
        'id,text,label\n1,"Great,a\n2,7600,a\n3,he is 6 ft 2",b\n',
        'label;text\n1;"Great\n0;fine\n1;he is 6 ft 2"\n',
        'id,text,label\nA1,"Great,1\n\nA2,he is 6 ft 2",1\n',
        'text\ttarget\n"Great\tsehr gut\nhe is 6 ft 2"\ter ist groß\n',
    ],
)
def test_stray_quotes_do_not_merge_rows(read, content):
    with pytest.raises(sg.ShiftguardError, match=r"line 2, opens a quote.*--no-quotes"):
        read(content)
    texts = [text for text, _ in read(content, quotes=False)]
    assert texts[0] == '"Great' and 'he is 6 ft 2"' in texts
    assert len(read(content, quotes=True)) < len(texts)


@pytest.mark.filterwarnings("error")
def test_cells_of_several_lines_stay_whole(read):
    texts = ["Hi,\nthanks, Ann", "It cost 1,000\nor so", 'a, b\r\n\r\n"c", d', "plain"]
    content = pandas.DataFrame({"text": texts, "label": [0, 1, None, 1]}).to_csv(index=False)
    assert [text for text, _ in read(content)] == texts


@pytest.mark.parametrize(
    "rest", ["", "fine\n", 'well, no\n"yes, sir"\nso, so\n', 'a "b"\n"c\nd"\n', '"Go"\nno\n']
)
def test_one_typed_column_is_not_merged(read, rest):
    content = 'text\n"Great\nhe is 6 ft 2"\n' + rest
    with pytest.raises(
        sg.ShiftguardError, match=r"line 2, .* joins 2 lines.*--no-quotes.*--quotes"
    ):
        read(content)
    assert [text for text, _ in read(content, quotes=False)] == content.splitlines()[1:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("texts", "options"),
    [
        (["a\nb", *["plain"] * 300, "c, d"], {}),
        (["a\nb", "plain", "c\nd"], {}),
        (['a\n"b" c', "plain"], {}),
        (["a\nb", "plain"], {"lineterminator": "\r\n"}),
        (["a\nb", "plain"], {"quoting": csv.QUOTE_ALL}),
        (["first", "", "last"], {}),
    ],
)
def test_one_written_column_is_read_as_it_is(read, texts, options):
    content = pandas.DataFrame({"text": texts}).to_csv(index=False, **options)
    assert [text for text, _ in read(content)] == texts


@pytest.mark.parametrize("order", [["text", "label"], ["label", "text"]])
@pytest.mark.parametrize("labels", [[0, 1], ["card lost", "spam"]])
@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("Items:\napples,3\npears,4", "\n"),
        ("total 1,000\nnext 2,500", "\n"),
        ('"Go," she said to 1,000 men\n"No," he said', "\n"),
        ("It cost 1,000 pounds\nor 2,500 in all", "\n"),
        ("Hello, Jo\nBye, Al", "\n"),
        ("a,1\nb,0\nc", "\r\n"),
    ],
)
def test_commas_around_a_line_break_are_no_rows(read, order, labels, text, ending):
    frame = pandas.DataFrame({"text": [text, "plain"], "label": labels})[order]
    assert read(frame.to_csv(index=False, lineterminator=ending))[0][0] == text


def test_a_decimal_comma_among_other_cells_of_several_lines(read):
    texts = ["it weighs 2,5 kg\nin all", "a\nb", "c\nd"]
    content = pandas.DataFrame({"text": texts, "label": "spam"}).to_csv(index=False)
    assert [text for text, _ in read(content)] == texts


@pytest.mark.parametrize("content", ["text,2023,2024\nhello,1,2\n", ",text,0\n0,hello,1\n"])
def test_a_header_may_have_numbers_beside_the_exact_name(read, content):
    assert read(content) == [("hello", None)]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("text\nok\n£50\n".encode("cp1252"), 3),
        (("text\n" + "café\n" * 5000).encode() + b"\xff\n", 5002),
        ("text\nok\n".encode("utf-16-le"), 1),
        ("text\nok\n".encode("utf-32"), 1),
    ],
    ids=["cp1252", "one bad byte", "no mark", "utf-32"],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_undecodable_files_are_refused_with_the_line(read, content, line, name):
    with pytest.raises(sg.ShiftguardError, match=f"line {line}, is not utf.*--encoding"):
        read(content, name)


def test_workbooks(read, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this export"])
    sheet = workbook.create_sheet("May")
    for cells in (["Tickets"], [], ["Text", "Label"], ["£50\nor so", 1], [], [404], ["NA", 0]):
        sheet.append(cells)
    workbook.save(tmp_path / "a.xlsx")
    assert read(None, "a.xlsx") == [("£50\nor so", "1"), ("404", ""), ("NA", "0")]
    workbook.copy_worksheet(sheet).title = "June"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(sg.ShiftguardError, match="'May', 'June'"):
        read(None, "a.xlsx")


def test_every_form_of_vectors_gives_the_same_result(tmp_path):
    x, y, model = blobs(9)
    frame = pandas.DataFrame(x.numpy()).add_prefix("f").assign(label=y.numpy(), group="a")
    frame.to_csv(tmp_path / "a.csv"), frame.to_excel(tmp_path / "a.xlsx")
    frame.set_axis(list("abcdefghi")).to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    pandas.DataFrame(x.numpy()).to_csv(tmp_path / "numbered.tsv", sep="\t")
    pandas.DataFrame({"embedding": x.tolist()}).to_parquet(tmp_path / "lists.parquet")
    np.save(tmp_path / "a.npy", x.numpy())
    forms = [*tmp_path.iterdir(), frame, frame.convert_dtypes(), frame.to_dict("records")]
    np.savetxt(tmp_path / "bare.csv", torch.cat([y[:, None], x], 1), delimiter=",")
    forms += [sg.Data(tmp_path / "bare.csv", header=False, label_column=1)]
    forms += [(pandas.DataFrame(x.numpy()), pandas.Series(y))]
    frame.set_axis(pandas.Index(list("abcdefghi"), name="id")).to_parquet(
        tmp_path / "indexed.parquet"
    )
    forms += [tmp_path / "indexed.parquet", frame.to_records(index=False)]
    forms += [x.numpy().astype(">f4"), x.numpy().astype(object), list(map(tuple, x.tolist()))]
    guard = sg.Guard(model, detector=None, batch_size=4)
    masked = np.ma.masked_equal(x.numpy(), x[1].max().item())
    assert [bool(error) for error in guard(masked).error] == [row == 1 for row in range(9)]
    for form in forms:
        torch.testing.assert_close(guard(form).logits, model(x))
    with pytest.raises(sg.ShiftguardError, match=r"not names of columns.*--no-header"):
        guard(tmp_path / "bare.csv")


def test_cells_that_are_no_numbers(read):
    (vector, _), *_ = read("a,b\n1,\n", modality=None)
    assert vector[0] == 1 and np.isnan(vector[1])
    with pytest.raises(sg.ShiftguardError, match=r"a.csv:3 has '1,5' in the column 'b'"):
        read("a;b\n1;2\n1;1,5\n", modality=None)
    rows = read('{"a": 1, "b": 2}\n{"b": 2, "a": 1, "label": 0}', "a.jsonl", None)
    assert [vector.tolist() for vector, _ in rows] == [[1, 2]] * 2


def test_a_guard_finds_its_columns_by_name(tmp_path):
    x, _, model = blobs(200)
    frame = pandas.DataFrame(x.numpy()).add_prefix("f")
    sg.Guard(model).fit(frame).save(tmp_path / "guard")
    guard, turned = sg.load(tmp_path / "guard", model), frame.iloc[:, ::-1].assign(note="fine")
    turned.rename(columns=str.upper).to_csv(tmp_path / "a.csv")
    for form in (
        turned,
        tmp_path / "a.csv",
        turned.to_dict("records"),
        pandas.DataFrame(x.numpy()),
        pandas.DataFrame({"embedding": x.tolist()}),
    ):
        torch.testing.assert_close(guard(form).logits, model(x))
    with pytest.raises(sg.ShiftguardError, match=r"lacks the columns \['f3'\]"):
        guard(frame.rename(columns={"f3": "other"}))
    with pytest.raises(sg.ShiftguardError, match="same order"):
        sg.Guard(model).fit(frame, train=frame.iloc[:, ::-1])
