"""The adapters' accuracy under shift, through `sg.stress`. Each adapter's cell is cached."""

import dataclasses
import statistics

from torch.nn import functional as F

import shiftguard as sg
from shiftguard.adapters import Nctta, Neo
from shiftguard.adapters._shared.terms import is_confident
from shiftguard.evaluation.stress.outcomes import MEASURES
from shiftguard.modalities.corruptions import CORRUPTIONS

from common import (
    CACHE,
    CIFAR_TRANSFORM,
    DISTILBERT,
    FOUR,
    RESNET_18,
    VIT_TINY,
    by_name,
    cached,
    cifar_resnet,
    run_parts,
    show,
    table,
    timm_model,
)

FAMILIES = {
    "Noise": CORRUPTIONS[:3],
    "Blur": CORRUPTIONS[3:7],
    "Weather": CORRUPTIONS[7:11],
    "Digital": CORRUPTIONS[11:],
}
THREE = ("gaussian_noise", "fog", "contrast")
COSTLY = ("cotta", "memo", "foa")


class PublishedNeo(Neo):
    """Takes no mean from normal data, even where the other adapters are given some."""

    def fit(self, normal):
        pass


class PublishedNeoContinual(PublishedNeo, sg.adapters.NeoContinual):
    pass


HEAD_ONLY = {
    "neo": PublishedNeo(),
    "neo, with the source mean": Neo(),
    "neo-continual": PublishedNeoContinual(),
    "t3a": "t3a",
    "lame": "lame",
}


def named(*names):
    return {name: name for name in names}


def every_adapter():
    rest = (name for name in sg.adapters.names() if name not in (*HEAD_ONLY, *COSTLY))
    return HEAD_ONLY | named(*rest)


@dataclasses.dataclass
class Run:
    """The measures of `adapters` and the unadapted model. Only those not yet cached are run."""

    name: str
    adapters: dict
    setting: dict

    def __post_init__(self):
        def key(title):
            return f"stress-{self.name}-{title}".replace(" ", "_")

        missing = {k: x for k, x in self.adapters.items() if not (CACHE / f"{key(k)}.pt").exists()}
        result = sg.stress(**self.setting, adapters=missing) if missing else None

        def measures(title):
            found = result.select(title)
            return {(x.stream, x.shift): {k: getattr(x, k) for k in MEASURES} for x in found}

        self.cells = {
            title: cached(key(title), lambda title=title: measures(title))
            for title in ("none", *self.adapters)
        }
        self.diagnoses = cached(key("diagnoses"), lambda: result.diagnoses)
        for refusal in result.refused if result else ():
            print(f"Refused {refusal.adapter}: {refusal.reason}")

    def cell(self, title, shifts=None, stream="single", of="accuracy", scale=100):
        """The mean over `shifts`, or over all but the clean data."""
        values = [
            measures[of]
            for (kind, shift), measures in self.cells.get(title, {}).items()
            if kind == stream and (shift in shifts if shifts else shift != "clean")
        ]
        return f"{scale * statistics.fmean(values):.1f}" if values else "refused"

    def show(self, title, columns=None, extra=(("ECE", "ece"),)):
        columns = columns or {shift: [shift] for shift in self.diagnoses}
        rows = [
            [
                name,
                *(self.cell(name, shifts) for shifts in columns.values()),
                self.cell(name),
                *(
                    self.cell(name, of=x, scale=1e-6 if x == "peak_bytes" else 100)
                    for _, x in extra
                ),
            ]
            for name in self.cells
        ]
        show(title, ["Adapter", *columns, "Mean, shifted", *(x for x, _ in extra)], rows)


def cifar_setting(data, **options):
    return {
        "model": cifar_resnet(data),
        "preprocess": CIFAR_TRANSFORM,
        "data": table(data, "cifar/cifar10_test", slice(3500)),
        "held_out": table(data, "cifar/cifar10_test", slice(3500, None)),
        "severity": 2,
        **options,
    }


def imagenet_setting(data, model, **options):
    return {
        "model": model,
        "data": data / "imagenet/val1k.parquet",
        "held_out": table(data, "imagenet/train1k", slice(128)),
        "severity": 5,
        "clean": False,
        **options,
    }


def cifar_run(data):
    return Run("cifar", every_adapter(), cifar_setting(data, shifts="all", rows=512))


def vit_run(data):
    adapters = HEAD_ONLY | named("tent", "nctta")
    return Run("vit-tiny", adapters, imagenet_setting(data, VIT_TINY, shifts=FOUR, rows=384))


def cifar(data):
    extra = (("ECE", "ece"), ("Peak MB", "peak_bytes"))
    cifar_run(data).show("CIFAR-10 ResNet-20", {"Clean": ["clean"]} | FAMILIES, extra)


def streams(data):
    def run(name, kinds, **options):
        return Run(f"cifar-{name}", adapters, cifar_setting(data, streams=kinds, **options))

    adapters = every_adapter()
    long = run("long", ["continual", "mixed"], shifts="all", rows=64, clean=False)
    skewed = run("skewed", ["class-sorted", "one-class"], shifts=["contrast"], rows=384)
    lone = run("lone", "batch-of-one", shifts=["contrast"], rows=128, clean=False)
    unknown = table(data, "cifar/cifar100_test")
    opened = run("open", "open-set", shifts=["contrast"], rows=256, clean=False, unknown=unknown)
    columns = {
        "Continual": lambda x: long.cell(x, stream="continual"),
        "Mixed": lambda x: long.cell(x, stream="mixed"),
        "Sorted, clean": lambda x: skewed.cell(x, ["clean"], "class-sorted"),
        "Sorted": lambda x: skewed.cell(x, stream="class-sorted"),
        "One class, clean": lambda x: skewed.cell(x, ["clean"], "one-class"),
        "One class": lambda x: skewed.cell(x, stream="one-class"),
        "Batch of one": lambda x: lone.cell(x, stream="batch-of-one"),
        "Open-set": lambda x: opened.cell(x, stream="open-set"),
        "Its AUROC": lambda x: opened.cell(x, stream="open-set", of="auroc"),
    }
    rows = [[name, *(cell(name) for cell in columns.values())] for name in long.cells]
    show("Streams, on the CIFAR-10 ResNet-20", ["Adapter", *columns], rows)


def costly(data):
    adapters = named("norm-stats", "tent", *COSTLY)
    run = Run("cifar-costly", adapters, cifar_setting(data, shifts=THREE, rows=200, clean=False))
    run.show("The costly adapters, on the CIFAR-10 ResNet-20")


def foa(data):
    # It takes 28 passes a batch and no gradients, so half precision serves.
    model = timm_model(VIT_TINY).bfloat16()
    setting = imagenet_setting(data, model, shifts=THREE, severity=3, rows=200, batch_size=50)
    Run("vit-tiny-foa", {"neo": PublishedNeo(), "foa": "foa"}, setting).show("FOA, on ViT-Tiny")


def vit(data):
    run, rows = vit_run(data), []
    run.show("ViT-Tiny")
    for shift, diagnosis in run.diagnoses.items():
        features, labels, weight, bias = diagnosis.shifted
        logits = F.linear(features, weight, bias)
        kept = is_confident(logits, Nctta().entropy_limit)
        predicted = logits[kept].argmax(1)
        right = 100 * (predicted == labels[kept]).float().mean()
        commonest = 100 * predicted.bincount().max() / len(predicted)
        rows.append([shift, int(kept.sum()), f"{right:.0f}", f"{commonest:.0f}"])
    header = ["Shift", "Rows kept", "Right, %", "In the commonest predicted class, %"]
    show("The unadapted ViT-Tiny's rows that pass NCTTA's filter", header, rows)


def vit_milder(data):
    setting = imagenet_setting(data, VIT_TINY, shifts=FOUR, rows=384, severity=3)
    Run("vit-tiny-3", {"neo": PublishedNeo()} | named("tent", "nctta"), setting).show("Severity 3")


def resnet(data):
    adapters = HEAD_ONLY | named("norm-stats", "tent", "nctta")
    setting = imagenet_setting(data, RESNET_18, shifts=THREE, rows=192)
    Run("resnet-18", adapters, setting).show("ResNet-18")


def pacs(data):
    def domain(name):
        columns = table(data, f"ood224/pacs_{name}")
        return columns | {"group": columns["label_name"]}

    shifted = {name: domain(name) for name in ("art_painting", "cartoon", "sketch")}
    setting = {"model": RESNET_18, "head": "probe", "held_out": domain("photo"), "clean": False}
    setting |= {"data": shifted["sketch"], "shifted": shifted}
    run = Run("pacs", HEAD_ONLY | named("norm-stats", "tent", "nctta"), setting)
    run.show("PACS", extra=(("ECE", "ece"), ("Worst class", "worst_group")))


def text(data):
    setting = {"model": DISTILBERT, "data": data / "text/sst2_dev.parquet", "rows": 256}
    setting |= {"shifts": ["typos", "dropped_words"], "severity": 5}
    adapters = named("neo", "t3a", "lame", "tent", "nctta")
    Run("sst-2", adapters, setting).show("DistilBERT on SST-2")


def ablation(data):
    variants = {"tent": "tent", "nctta": "nctta", "the paper's form": Nctta.paper()}
    variants |= {f"alpha={alpha}": Nctta(alpha=alpha) for alpha in (0, 0.5, 1)}
    variants |= {f"k={k}": Nctta(k=k) for k in (1, 3, 10)}
    variants |= {f"alignment={loss}": Nctta(alignment=loss) for loss in ("l2", "triplet")}
    variants |= {"gamma=0": Nctta(gamma=0)}
    # Each model leaves out the k that is its default.
    small = cifar_setting(data, shifts=THREE, rows=768, clean=False, held_out=None)
    large = imagenet_setting(data, VIT_TINY, shifts=["fog"], rows=384, held_out=None)
    runs = [
        Run(f"{name}-ablation", {k: x for k, x in variants.items() if k != default}, setting)
        for name, setting, default in (("cifar", small, "k=3"), ("vit-tiny", large, "k=10"))
    ]
    rows = [
        [name, *(run.cell(name if name in run.cells else "nctta") for run in runs)]
        for name in ("none", *variants)
    ]
    show("NCTTA's ablation", ["Variant", "ResNet-20", "ViT-Tiny"], rows)


if __name__ == "__main__":
    run_parts(
        __doc__, by_name(cifar, streams, costly, vit, vit_milder, foa, resnet, pacs, text, ablation)
    )
