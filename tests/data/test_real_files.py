"""Files as people really save them give the clean result, or a message that names the cause."""

import numpy as np
import pytest
from PIL import Image

import shiftguard as sg
from shiftguard.data import open_data
from shiftguard.modalities.image.decoding import decode

ROWS = [("NA", "1"), ("café, “naïve”; it’s £5", "0"), ('two\nlines "quoted"', "1")]


def table(separator=",", header=("text", "label"), newline="\n"):
    quoted = [['"' + text.replace('"', '""') + '"', label] for text, label in ROWS]
    return "".join(separator.join(cells) + newline for cells in (header, *quoted))


def read(path, **options):
    batches = open_data(sg.Data(path, **options), "text").batches(2)
    return [row for batch in batches for row in zip(batch.items, batch.labels, strict=True)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        table(),
        table(";", newline="\r\n"),
        table("\t", newline="\r"),
        table("|", (" Text ", "LABEL")),
        "Export of text, 2026\n\n" + table(";"),
        "sep=;\n" + table(";") + ";\n\n",
        table(newline="\n\n"),
        table(newline=",,\n"),
    ],
)
def test_tables(content, encoding, tmp_path):
    (tmp_path / "a.csv").write_bytes(content.encode(encoding))
    assert read(tmp_path / "a.csv", encoding=None if "utf" in encoding else encoding) == ROWS


def test_one_column_keeps_its_commas_and_quotes(tmp_path):
    (tmp_path / "a.csv").write_text('text\nwell, fine\n"Great" film\n"a ""b"", c"\ntext\n')
    expected = ["well, fine", '"Great" film', 'a "b", c', "text"]
    assert [text for text, _ in read(tmp_path / "a.csv")] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nok,1\nwell, fine,1\n", "line 3, has 3 cells"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "line 2, has broken quoting"),
        ("a.csv", "body,label\nok,1\n", "no column 'text'.*'body'"),
        ("a.csv", "text,Text\na,b\n", "Keep one"),
        ("a.csv", "", "no column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2, is not JSON"),
        ("a.parquet", "text\n", "not readable Parquet"),
        ("a.xlsx", "PK", r"\.csv"),
        ("a.xls", "", r"\.xlsx"),
        ("a.npy", "text", "not an array"),
    ],
)
def test_ambiguous_or_broken_tables_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(sg.ShiftguardError, match=message):
        read(tmp_path / name)


GREY = Image.fromarray(np.add.outer(np.arange(24) * 8, np.arange(32)).astype(np.uint8))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GREY.rotate(90, expand=True).save(path, exif=exif, quality=98)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("grey.png", GREY.save),
        ("palette.GIF", GREY.convert("P").save),
        ("alpha.png", GREY.convert("RGBA").save),
        ("cmyk.JPG", GREY.convert("CMYK").save),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save),
        ("ünï 猫.webp", lambda path: GREY.save(path, lossless=True)),
        ("turned.jpeg", turned),
    ],
)
def test_images(name, write, tmp_path):
    write(tmp_path / name)
    (path,) = next(open_data(tmp_path, "image").batches(9)).items
    assert np.abs(np.asarray(decode(path)).astype(int) - np.asarray(GREY.convert("RGB"))).max() <= 4


def test_transparency_shows_white():
    assert decode(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "not an image"),
        (lambda path: path.write_bytes(b"II*\0\x08\0\0\0" + bytes(6)), "the TIFF is damaged, or"),
        (lambda path: (GREY.save(path), path.write_bytes(path.read_bytes()[:55])), "truncated"),
        (Image.new("1", (9000, 9000)).save, "limit is 80,000,000"),
        (Image.new("1", (1, 5000)).save, "100 to 1"),
        (lambda path: path.symlink_to("nowhere.png"), "No such file"),
    ],
)
def test_bad_images_are_named(write, message, tmp_path):
    write(tmp_path / "bad.png")
    with pytest.raises(sg.ShiftguardError, match=message):
        decode(tmp_path / "bad.png")


def test_folders_skip_strays_and_follow_links_once(tmp_path):
    for name in ("cat/deep/a.png", "cat/._a.png", ".cache/b.png", "__MACOSX/c.png", "loose.png"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        GREY.save(tmp_path / "data" / name, "PNG")
    (tmp_path / "data/cat/Thumbs.db").write_text("")
    (tmp_path / "elsewhere").mkdir()
    GREY.save(tmp_path / "elsewhere/d.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/loop").symlink_to(tmp_path / "data")
    batch = next(open_data(tmp_path / "data", "image").batches(9))
    assert [path.name for path in batch.items] == ["a.png", "d.png", "loose.png"]
    assert batch.labels == ("cat", "dog", None)
