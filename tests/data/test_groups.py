"""Each row's group arrives from every form of data, as a string or None."""

import datasets
import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import DataLoader

import shiftguard as sg
from shiftguard.cli.options import class_names
from shiftguard.data import open_data

from helpers import image_folder

TEXTS, IDS, EXPECTED = list("abcde"), [7, 7, 8, 9, 8], list("77898")


def groups_of(data, modality="text"):
    return [row.group for batch in open_data(data, modality).batches(2) for row in batch.rows()]


@pytest.mark.parametrize("column", ["group", "Patient"])
def test_group_columns(column, tmp_path):
    frame = pandas.DataFrame({"text": TEXTS, column: IDS})
    frame.to_csv(tmp_path / "a.csv"), frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    hub, tokens = datasets.Dataset.from_pandas(frame), torch.ones(5, 3, dtype=torch.long)
    texts = [*tmp_path.iterdir(), frame, frame.to_dict("list"), frame.to_dict("records"), hub]
    texts += [DataLoader(hub, 3), {"input_ids": tokens, column: IDS}, (frame, [0] * 5)]
    texts += [[{"input_ids": x, column: y} for x, y in zip(tokens, IDS, strict=True)]]
    tensors = [
        {"image": torch.zeros(5, 3, 4, 4), column: torch.tensor(IDS)},
        {"image": np.zeros((5, 6)), column: EXPECTED, "label": np.arange(5)},
        {"x": torch.zeros(5, 6), column: np.array(IDS, dtype=float)},
    ]
    named = None if column == "group" else "patient"
    for modality, forms in (("text", texts), (None, tensors)):
        for form in forms:
            assert groups_of(sg.Data(form, group_column=named), modality) == EXPECTED
            assert named or groups_of(sg.Data(form, groups=False), modality) == [None] * 5
            with pytest.raises(sg.ShiftguardError, match="no column 'site'"):
                groups_of(sg.Data(form, group_column="site"), modality)


def test_missing_ids_are_none():
    ids = [1.0, float("nan"), None, " ", pandas.NA]
    assert groups_of({"text": TEXTS, "group": ids}) == ["1", None, None, None, None]


def test_ids_attach_to_any_data(tmp_path):
    x = torch.zeros(5, 3, 4, 4)
    for form in (image_folder(tmp_path, 5), x, (x, IDS), iter(x), DataLoader(x, 3), sg.Data(x)):
        assert groups_of(sg.Data(form, groups=torch.tensor(IDS)), "image") == EXPECTED
    for form in (tmp_path, x, list(x)):
        with pytest.raises(sg.ShiftguardError, match="has no columns"):
            groups_of(sg.Data(form, group_column="patient"), "image")


@pytest.mark.parametrize(
    ("groups", "message"), [(IDS[1:], "too few"), (IDS * 2, "more groups"), ("abcde", "a list")]
)
def test_ids_and_inputs_must_pair_up(groups, message):
    with pytest.raises(sg.ShiftguardError, match=message):
        groups_of(sg.Data(iter(TEXTS), groups=groups))


def test_class_names_of_the_command_line(tmp_path):
    (tmp_path / "names.txt").write_text("tabby, tabby cat\r\ndog\r\n\r\n", encoding="utf-8-sig")
    assert class_names(str(tmp_path / "names.txt")) == ["tabby, tabby cat", "dog"]
    assert class_names("cat, sea lion") == ["cat", "sea lion"]
    for wrong, message in (("typo.txt", "no file"), ("cat,,dog", "empty name")):
        with pytest.raises(sg.ShiftguardError, match=message):
            class_names(wrong)
