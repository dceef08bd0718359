"""The guard beside the bare model in ONNX Runtime, in float32 and in int8."""

import random
from functools import partial

import torch
from sklearn.metrics import roc_auc_score
from tuned_script import ImageScript, TextScript

import shiftguard as sg

from common import MINILM, RESNET_50, VIT_SMALL, by_name, cached, files, race, show, table

MODELS = {"ResNet-50": RESNET_50, "ViT-Small": VIT_SMALL, "MiniLM": MINILM}


def normal_rows(data, name):
    if name == MINILM:
        return table(data, "text/clinc150_val", slice(0, None, 2))
    return files(data, "imagenet/train1k", slice(200))


def in_batches(run, batches):
    return lambda: [run(batch) for batch in batches]


def _overhead(data, name):
    guards = [sg.Guard(name, precision=x).fit(normal_rows(data, name)) for x in (None, "int8")]
    if name == MINILM:
        script, rows = (
            TextScript(name, False),
            random.Random(0).sample(table(data, "text/clinc150_test")["text"], 640),
        )
        for_script, sizes = script.tokens, {1: 128, 64: 640}
    else:
        photos = files(data, "imagenet/val1k", slice(64))
        script, rows = ImageScript(name), guards[0].model.modality.prepare(photos)[0].main
        for_script, sizes = (lambda x: [x.numpy()]), {1: 24, 64: 64}
    for size, count in sizes.items():
        batches = [rows[at : at + size] for at in range(0, count, size)]
        guards[0].warm_up(batches[0][:8])
        bare = in_batches(lambda x: script.run(*x), list(map(for_script, batches)))
        runs = [bare, *(in_batches(x.new_stream(), batches) for x in guards)]
        bare, exact, rounded = race(dict(enumerate(runs)), repeats=3).values()
        yield size, f"{1000 * bare / count:.2f}", f"{exact / bare:.2f}", f"{bare / rounded:.2f}"


def overhead(data):
    rows = [[title, *row] for title, name in MODELS.items() for row in _overhead(data, name)]
    header = ["Model", "Batch", "Bare, ms a row", "Guard's time", "Guard in int8, times faster"]
    show("Beside the bare model in ONNX Runtime", header, rows)


def _quality(data, name, precision):
    guard = sg.Guard(name, precision=precision).fit(normal_rows(data, name))
    if name == MINILM:
        known = table(data, "text/clinc150_test", slice(3000))
        unknown = table(data, "text/clinc150_oos_test")["text"]
    else:
        parts = table(data, "imagenet/val1k", slice(700)), table(data, "imagenet/subset_val")
        known = {key: parts[0][key] + parts[1][key] for key in ("image", "label")}
        unknown = files(data, "ood224/dtd", slice(150)) + files(data, "ood224/flowers", slice(150))
    found, odd = guard(known), guard(unknown)
    right = found.label == torch.tensor(known["label"])
    auroc = roc_auc_score([0] * len(found) + [1] * len(odd), torch.cat([found.score, odd.score]))
    return f"{100 * right.float().mean():.1f}", f"{100 * auroc:.1f}", str(guard.agreement)


def int8(data):
    rows = []
    for title, name in MODELS.items():
        rounded, exact = (
            cached(f"quality-{title}-{x}", partial(_quality, data, name, x)) for x in ("int8", None)
        )
        rows.append([title, exact[0], rounded[0], exact[1], rounded[1], rounded[2]])
    show("int8", ["Model", "Accuracy", "In int8", "AUROC", "In int8", "`fit` reports"], rows)


def small_job(data):
    def job(name, accelerate):
        rows = files(data, "imagenet/val1k", slice(100))
        rows = table(data, "text/clinc150_val", slice(100))["text"] if name == MINILM else rows
        sg.Guard(name, accelerate=accelerate).fit(rows[:90])(rows[90:])

    rows = []
    for title, name in MODELS.items():
        plain, default = race({x: partial(job, name, x) for x in (False, True)}, 1).values()
        rows.append([title, f"{plain:.1f}", f"{default:.1f}"])
    show("Fit on 90 rows and judge 10", ["Model", "Plain module, s", "Default, s"], rows)


PARTS = by_name(overhead, int8, small_job)
