"""A dataset's integer labels keep their names, whatever wraps it."""

import datasets
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from shiftguard.data import open_data


def dataset(classes, **attributes):
    made = TensorDataset(torch.zeros(len(classes), 2), torch.arange(len(classes)))
    vars(made).update(classes=classes, **attributes)
    return made


def names_of(data, modality=None):
    batches = open_data(data, modality).batches(2)
    return [row.label_name for batch in batches for row in batch.rows()]


PETS, WILD = dataset(["cat", "dog"]), dataset(["fox", ("tench", "Tinca tinca")])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (Subset(Subset(PETS, [1, 0]), torch.tensor([0])), ["dog"]),
        (ConcatDataset([PETS, WILD]), ["cat", "dog", "fox", "tench, Tinca tinca"]),
        (Subset(ConcatDataset([PETS, Subset(WILD, [0])]), [-1, 0]), ["fox", "cat"]),
        (dataset(["cat"], target_transform=abs), [None]),
    ],
)
def test_wrapped_datasets(data, expected):
    assert names_of(data) == names_of(DataLoader(data, 3)) == expected


def test_shuffled_loaders():
    joined = ConcatDataset([Subset(PETS, [1]), PETS])
    assert sorted(names_of(DataLoader(joined, 2, shuffle=True))) == ["cat", "dog", "dog"]
    with pytest.warns(UserWarning, match="different classes"):
        assert names_of(DataLoader(PETS + WILD, 2, shuffle=True)) == [None] * 4


def test_hugging_face_datasets_and_their_parquet(tmp_path):
    hub = datasets.Dataset.from_dict({"text": list("abc"), "Label": [1, 0, -1]})
    hub = hub.cast_column("Label", datasets.ClassLabel(names=["cat", "dog"]))
    hub.to_parquet(tmp_path / "a.parquet")
    for form in (hub, tmp_path / "a.parquet", Subset(hub, [0, 1, 2]), DataLoader(hub, 2)):
        assert names_of(form, "text") == ["dog", "cat", None]
