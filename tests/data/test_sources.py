import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset, default_collate

import shiftguard as sg
from shiftguard.data import open_data
from shiftguard.data.labels import Labels
from shiftguard.data.prefetch import prefetch
from shiftguard.modalities.image.imagenet import imagenet_classes

from helpers import (
    image_folder,
    image_model,
    picture_transform,
    text_model,
    texts,
    tokenizer,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return image_folder(tmp_path_factory.mktemp("images"), 20)


def labels_of(data, classes, modality="text"):
    labels = Labels()
    for batch in open_data(data, modality).batches(7):
        labels.extend(batch, range(len(batch)))
    return labels.indices(classes).tolist()


def test_every_form_of_image_data_gives_the_same_result(folder, tmp_path):
    dataset = torchvision.datasets.ImageFolder(folder, picture_transform())
    paths, y = [path for path, _ in dataset.samples], torch.tensor(dataset.targets)
    x = torch.stack([image for image, _ in dataset])
    structs = [{"bytes": (folder / path).read_bytes(), "path": None} for path in paths]
    pq.write_table(pa.table({"image": structs, "label": y.numpy()}), tmp_path / "images.parquet")
    relative = [path.removeprefix(f"{folder}/") for path in paths]
    pandas.DataFrame({"Image": relative, "Label": y}).to_csv(folder / "index.csv", index=False)
    hub = datasets.Dataset.from_dict({"image": paths, "label": y.tolist()})
    labelled = [
        folder,
        str(folder / "index.csv"),
        tmp_path / "images.parquet",
        (x, y),
        (x.double().numpy(), y.numpy()),
        (paths, y.tolist()),
        dataset,
        torchvision.datasets.ImageFolder(folder),
        TensorDataset(x, y),
        DataLoader(dataset, batch_size=6),
        hub.cast_column("image", datasets.Image()),
        list(zip(x, y, strict=True)),
        DataLoader(dataset, batch_size=None),
        DataLoader(dataset, batch_size=2, collate_fn=list),
        DataLoader(dataset, 6, collate_fn=lambda rows: [x.numpy() for x in default_collate(rows)]),
        DataLoader(hub, batch_size=2, collate_fn=lambda rows: rows),
        *map(hub.cast_column("image", datasets.Image()).with_format, ("torch", "pandas", "arrow")),
    ]
    unlabelled = [
        x,
        list(x),
        paths,
        iter(paths),
        list(map(dataset.loader, paths)),
        DataLoader(x, 3),
        DataLoader(x, 2, collate_fn=list),
        pandas.Series(structs),
    ]
    guard = sg.Guard(image_model(), detector=None, preprocess=picture_transform(), batch_size=8)
    for data in labelled + unlabelled:
        torch.testing.assert_close(guard(data).logits, image_model()(x).detach())
    for data in labelled:
        assert labels_of(data, list("0123"), "image") == y.tolist()
    assert guard(paths[0]).source == [paths[0]] and len(guard(dataset.loader(paths[0]))) == 1


def test_a_transforms_tensor_outranks_the_image_beside_it(folder):
    def flipped(rows):
        return rows | {"pixel_values": [picture_transform()(x).flip(1) for x in rows["image"]]}

    hub = datasets.Dataset.from_dict({"image": list(map(str, folder.rglob("*.png")))})
    hub = hub.cast_column("image", datasets.Image()).with_transform(flipped)
    x = torch.stack(hub[:]["pixel_values"])
    guard = sg.Guard(image_model(), detector=None, preprocess=picture_transform())
    for form in (hub, hub[:]):
        torch.testing.assert_close(guard(form).logits, image_model()(x).detach())
    raw = guard(sg.Data(hub, input_column="image"))
    torch.testing.assert_close(raw.logits, image_model()(x.flip(2)).detach())


def test_splits_and_sparse_matrices_are_refused():
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]}))
    for data, remedy in ((splits, r"splits \['train'\]"), (scipy.sparse.eye(3), "toarray")):
        with pytest.raises(sg.ShiftguardError, match=remedy):
            open_data(data, None)


def test_every_form_of_text_data_gives_the_same_result(tmp_path):
    data, labels = texts(10)
    frame = pandas.DataFrame({"text": data, "label": labels})
    frame.to_csv(tmp_path / "a.csv"), frame.to_csv(tmp_path / "a.TSV", sep="\t")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.txt").write_text("\n\n".join(data))
    hub = datasets.Dataset.from_pandas(frame)
    tokens = tokenizer()(data, padding=True, return_tensors="pt")
    renamed = sg.Data(frame.rename(columns={"text": "body"}), input_column="body")
    loaders = [DataLoader(rows, 4) for rows in (hub, data, list(zip(data, labels, strict=True)))]
    loaders.append(DataLoader([(text, "a name") for text in data], 2, collate_fn=list))
    guard = sg.Guard(text_model(), detector=None, preprocess=tokenizer())
    for form in [*tmp_path.iterdir(), frame, hub, tokens, renamed, tuple(data), *loaders]:
        torch.testing.assert_close(guard(form).logits, text_model()(**tokens).logits.detach())
    assert guard(("cat", "dog")).text == ["cat", "dog"]


def test_bad_texts_are_error_rows():
    guard = sg.Guard(text_model(), detector=None, preprocess=tokenizer())
    verdict = guard(["", None, "cat", 7, "x" * 1_000_001, "\ud800", float("nan")])
    assert [error is None for error in verdict.error] == [row == 2 for row in range(7)]
    assert "limit" in verdict.error[4] and verdict.label[0] == -1 and verdict.label_name[0] is None
    with pytest.raises(sg.ShiftguardError, match="A bare string is a path"):
        guard("a cat " * 100)


CLASSES = ["tabby, tabby cat", "crane", "Sea lion", "crane", "1"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": [2, -1, 0]}, [2, -1, 0]),
        ({"label": [2.0, float("nan"), 0.0]}, [2, -1, 0]),
        ({"label": ["sea_lion", "", "Tabby cat"]}, [2, -1, 0]),
        ({"label": ["1", "-1", "tabby"]}, [4, -1, 0]),
        ({"label": [0, 1, -1], "label_name": ["sea lion", "tabby", "other"]}, [2, 0, -1]),
        ({"label": [3, 1, 0], "label_name": ["crane", "crane", "tabby"]}, [3, 1, 0]),
    ],
)
def test_names_decide_where_they_can_and_integers_otherwise(columns, expected):
    assert labels_of({"text": list("abc"), **columns}, CLASSES) == expected


@pytest.mark.parametrize(("label", "cause"), [("dog", "none"), ("crane", "2"), (5, "not one of")])
def test_labels_that_do_not_match_point_to_the_probe(label, cause):
    with pytest.raises(sg.ShiftguardError, match=f'{cause}.*head="probe"'):
        labels_of((["a"], [label]), CLASSES)


def test_wordnet_ids_match_an_imagenet_model():
    short_names = [name.split(",")[0] for name in imagenet_classes(1000).values()]
    assert labels_of((["a", "b"], ["n03394916", "Tinca tinca"]), short_names) == [566, 0]


def test_labels_and_inputs_must_pair_up():
    with pytest.raises(sg.ShiftguardError, match="2 inputs and 1 labels"):
        open_data((["a", "b"], [0]), "text")


def test_prefetching_stays_one_ahead_and_passes_errors_on():
    made = []

    def items():
        for item in range(5):
            made.append(item)
            yield item
        raise KeyError("source")

    with pytest.raises(KeyError, match="source"):
        for item in prefetch(items()):
            assert len(made) <= item + 2
