"""Makes format_1.zip: guards as the first release saved them, and the verdicts that it gave.

It runs with commit ad42b21 only. With that commit checked out in RELEASE:

    PYTHONPATH=RELEASE/src python tests/released/make_format_1.py

The archive stands for files that users have, so never make it again to get a test to pass.

    cases.json    for each guard: its model, its next rows, and what the release answered
    guards/       one folder for each guard
    states/       a server's state folder, under the name of its guard
    models/       weights, and folders of transformers models
    rows/         the next rows

No fixture holds the classes in NEVER_SAVED.
"""

import json
import re
import shutil
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf
import user_code
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn import functional as F
from torchvision import transforms

import shiftguard as sg
from shiftguard import adapters, detectors, saving
from shiftguard.parts import Part
from shiftguard.serving import StateFolder

NEVER_SAVED = {
    # Bases, which are saved only through their subclasses.
    *("Method", "Detector", "TokenDetector", "ReshapedEnergy"),
    *("Adapter", "HeadAdapter", "ForkAdapter", "BatchNormAdapter", "GradientAdapter"),
    *("Preprocess", "ImagePreprocess", "TextPreprocess"),
    # The user's own code, which is saved as None and passed again.
    *("ImageFunction", "TextFunction"),
}
ARCHIVE = Path(__file__).resolve().with_name("format_1.zip")
ROOT = Path()  # a temporary folder, while the script runs
BATCH = 16
NEXT = 3 * BATCH  # an optimiser's state shows only from the second batch
TOPICS = [
    ["cat", "dog", "horse", "bird", "fish", "mouse"],
    ["red", "green", "blue", "black", "white", "pink"],
    ["one", "two", "three", "four", "five", "six"],
    ["run", "walk", "jump", "swim", "fly", "sit"],
]
FOREIGN = ["alpha", "beta", "gamma", "delta", "zeta", "theta"]
CASES = {}


def generator(seed):
    return torch.Generator().manual_seed(seed)


def around(centres, rows, seed):
    random = generator(seed)
    labels = torch.randint(len(centres), (rows,), generator=random)
    return centres[labels] + torch.randn(rows, *centres.shape[1:], generator=random), labels


def vectors(rows, seed=0):
    return around(2 * torch.randn(6, 8, generator=generator(98)), rows, seed)


def images(rows, seed=0):
    return around(F.interpolate(torch.randn(4, 3, 2, 2, generator=generator(99)), 8), rows, seed)


def shifted_vectors(rows, seed):
    return vectors(rows, seed)[0] + 3 * torch.eye(8)[::2].sum(0)


def shifted_images(rows, seed):
    return 0.4 * images(rows, seed)[0] + 0.8


def setting(model):
    """A model's normal rows, its shifted rows, and the name of its next shifted rows."""
    if model == "mlp":
        return vectors, shifted_vectors, "shifted-vectors"
    return images, shifted_images, "shifted-images"


def pictures(rows, seed=0):
    """Large enough for a JPEG to be decoded at a reduced size."""
    pixels = (images(rows, seed)[0] * 32 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1)
    return [Image.fromarray(x.numpy()).resize((48, 40)) for x in pixels]


def texts(rows, seed=0, topics=TOPICS):
    """Each fits one window."""
    random = np.random.default_rng(seed)
    labels = random.integers(len(topics), size=rows)
    return [" ".join(random.choice(topics[x], random.integers(5, 12))) for x in labels], labels


def write_rows():
    (ROOT / "rows" / "pictures").mkdir(parents=True)
    tensors = {}
    for name, normal, shifted in (
        ("vectors", vectors, shifted_vectors),
        ("images", images, shifted_images),
    ):
        tensors[name] = torch.cat([normal(12, 7)[0], shifted(4, 8)])
        tensors[f"shifted-{name}"] = shifted(NEXT, 9)
    save_file(tensors, ROOT / "rows" / "tensors.safetensors")
    for number, picture in enumerate(pictures(8, 7)):
        picture.save(ROOT / "rows" / "pictures" / f"{number}.jpg")
    mixed = texts(9, 7)[0] + texts(3, 8, [FOREIGN])[0]
    (ROOT / "rows" / "texts.json").write_text(json.dumps(mixed))


def write_modules():
    (ROOT / "models").mkdir()
    for name, build in user_code.ARCHITECTURES.items():
        torch.manual_seed(0)
        module = build()
        optimiser = torch.optim.Adam(module.parameters(), 1e-2)
        data = {"mlp": vectors, "tempered": vectors, "cnn": images, "vit": images}.get(name)
        for step in range(80 if data else 0):
            x, y = data(32, 1000 + step)
            optimiser.zero_grad()
            F.cross_entropy(module(x), y).backward()
            optimiser.step()
        save_file(module.state_dict(), ROOT / "models" / f"{name}.safetensors")


def tokenizer():
    words = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", *(w for t in TOPICS for w in t), *FOREIGN]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 3), ("[SEP]", 1)]
    )
    special = {"pad_token": "[PAD]", "eos_token": "[SEP]", "unk_token": "[UNK]"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=16, **special)


def write_transformers():
    torch.manual_seed(0)
    tokens = {"vocab_size": 34, "pad_token_id": 0, "eos_token_id": 1}
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 12, "initializer_range": 0.3}
    bert = {**sizes, **tokens, "max_position_embeddings": 16, "num_labels": 4}
    gpt = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 24, "bos_token_id": 3, **tokens}
    gpt |= {"initializer_range": 0.3, "num_labels": 4}
    t5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, **tokens}
    resnet = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    built = {
        "bert": hf.BertModel(hf.BertConfig(**bert)),
        "bert-classifier": hf.BertForSequenceClassification(hf.BertConfig(**bert)),
        "gpt": hf.GPT2LMHeadModel(hf.GPT2Config(**gpt)),
        "gpt-classifier": hf.GPT2ForSequenceClassification(hf.GPT2Config(**gpt)),
        "t5": hf.T5ForConditionalGeneration(hf.T5Config(**t5, decoder_start_token_id=0)),
        "resnet": hf.ResNetModel(hf.ResNetConfig(**resnet)),
    }
    for name, module in built.items():
        module.save_pretrained(ROOT / "models" / name)


def sentence_encoder(mode, normalise):
    """The encoder's weights in a folder that declares a pooling. The guard remembers it."""
    folder = shutil.copytree(ROOT / "models" / "bert", ROOT / "scratch" / mode)
    steps = ["Transformer", "Pooling", *["Normalize"] * normalise]
    listed = [{"type": f"sentence_transformers.models.{x}", "path": x} for x in steps]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text(json.dumps({"pooling_mode": mode}))
    return folder


def guard_of(model, **options):
    given = model if isinstance(model, Path) else user_code.model(ROOT, model)
    return sg.Guard(given, **{"false_alarms": 0.2, "batch_size": BATCH, **options})


def status(guard):
    return guard.drift.status() if guard.drift else None


def keep(name, guard, model, rows, function=None, stream=None, **notes):
    """Saves a guard, opens it, and notes its answers. `stream` goes to a server's state folder."""
    assert name not in CASES
    guard.save(ROOT / "guards" / name)

    def opened():
        given = user_code.model(ROOT, model)
        return sg.load(ROOT / "guards" / name, given, preprocess=user_code.FUNCTIONS[function])

    guard = opened()
    if stream is not None:
        state = StateFolder(ROOT / "states" / name, guard)
        guard(stream)
        state.changed()
        state.close()
        guard = opened()
        StateFolder(ROOT / "states" / name, guard).close()
        assert guard.drift.alarm
    case = {"model": model, "rows": rows, "function": function, "state": stream is not None}
    case |= {"classes": guard.classes, "p_threshold": guard.p_threshold, "before": status(guard)}
    verdict = guard(user_code.rows(ROOT, rows))
    assert not any(verdict.error), name
    for column in ("logits", "label", "score", "p_value", "unknown", "calibrated"):
        values = getattr(verdict, column)
        case[column] = None if values is None else values.tolist()
    if guard.p_threshold is not None:
        case["rank"] = 1 / (len(guard.pipeline.threshold.scores) + 1)
    CASES[name] = json.loads(
        json.dumps(case | {"after": status(guard)} | notes),
        parse_float=lambda text: float(f"{float(text):.6g}"),
    )
    stateless = name in ("adapter-lame", "adapter-memo", "adapter-norm-stats", "auto-fresh")
    settled = name.startswith("auto") and name.endswith("calibrated")  # `reset` keeps its remedy
    if guard.adapter and not (stateless or settled):
        # A reader that dropped the stream's state must fail the test.
        guard.reset()
        moved = (guard(user_code.rows(ROOT, rows)).logits - verdict.logits).abs().max()
        assert moved > 0.01 * verdict.logits.abs().max(), name


def keep_feature_detectors():
    elsewhere = ("ap-ood", "perplexity", "entropy", "gaia", "odin", "adascale")
    chosen = {name: name for name in detectors.names() if name not in elsewhere} | {
        "fold-react": detectors.Fold(variant="react"),
        "fold-ash": detectors.Fold(variant="ash", alpha=0.3, divisor="feature"),
        "ash-b": detectors.ASH(variant="b", percentile=50),
        "gradpca-sum": detectors.GradPCA(aggregation="sum"),
        "gradpca-vector": detectors.GradPCA(aggregation="vector"),
    }
    for name, detector in chosen.items():
        guard = guard_of("mlp", detector=detector).fit(vectors(120))
        keep(f"detector-{name}", guard, "mlp", "vectors")
    guard = guard_of("mlp").fit(vectors(120), train=vectors(60, 1), outliers=shifted_vectors(30, 2))
    keep("detector-auto-outliers", guard, "mlp", "vectors")
    guard = guard_of("headless").fit(vectors(80)[0])
    keep("detector-auto-headless", guard, "headless", "vectors")
    with user_code.own_detector() as kind:
        guard = guard_of("mlp", detector=kind(p=1.0)).fit(vectors(80))
        keep("detector-own", guard, "mlp", "vectors", own_detector=True)
    on_images = {name: name for name in ("gaia", "odin", "adascale")} | {
        "gaia-z": detectors.GAIA(variant="z"),
        "gradpca-layer": detectors.GradPCA(layers=("0",)),
        "gradpca-layers-vector": detectors.GradPCA(layers=("0", "8"), aggregation="vector"),
    }
    for name, detector in on_images.items():
        guard = guard_of("cnn", detector=detector).fit(images(80))
        keep(f"detector-{name}", guard, "cnn", "images")


def keep_text():
    normal, foreign = texts(100)[0], texts(24, 1, [FOREIGN])[0]
    brief = {"side": "output", "max_tokens": 4}
    apood, pooled = detectors.APOOD, detectors.MeanPooled
    for name, model, detector, outliers in (
        ("auto-text", "bert", "auto", None),
        ("auto-text-outliers", "bert", "auto", foreign),
        ("ap-ood", "bert", "ap-ood", None),
        ("ap-ood-outliers", "bert", apood(steps=10), foreign),
        ("ap-ood-paper", "bert", apood.paper(steps=10), None),
        ("ap-ood-paper-outliers", "bert", apood.paper(steps=10), foreign),
        ("ap-ood-layer", "bert-classifier", apood(layer=0, span=2), None),
        ("ap-ood-output", "t5", apood(**brief), None),
        ("mean-pooled", "bert", pooled(detector=detectors.KNN(k=3)), None),
        ("mean-pooled-output", "gpt", pooled(**brief), None),
        ("perplexity", "gpt", "perplexity", None),
        ("perplexity-output", "t5", detectors.Perplexity(max_tokens=4), None),
        ("entropy", "t5", detectors.Entropy(samples=3, max_tokens=4), None),
    ):
        guard = guard_of(model, detector=detector, preprocess=tokenizer())
        guard.fit(normal, outliers=outliers)
        assert detector != "auto" or "ap-ood" in [x.name for x in guard.detector.members]
        keep(f"detector-{name}", guard, model, "texts")
    for name, model in (("text", "bert-classifier"), ("per-token", "gpt-classifier")):
        keep(f"head-{name}", guard_of(model, preprocess=tokenizer()).fit(normal), model, "texts")
    guard = guard_of("bert", preprocess=tokenizer()).fit(texts(100))
    assert guard.model.probe
    keep("head-probe-text", guard, "bert", "texts")
    for mode in ("cls", "mean", "max", "lasttoken"):
        folder = sentence_encoder(mode, normalise=mode == "mean")
        detector = "auto" if mode == "mean" else "mahalanobis"
        guard = guard_of(folder, detector=detector, preprocess=tokenizer()).fit(normal)
        keep(f"pooling-{mode}", guard, "bert", "texts")


def keep_models():
    plain = {"detector": "mahalanobis"}
    for model in ("single-logit", "tempered", "softmax", "log-softmax", "sigmoid"):
        keep(f"head-{model}", guard_of(model).fit(vectors(80)[0]), model, "vectors")
    for name, options in {
        "head-probe": {"head": "probe"},
        "head-named": {"head": "3", "classes": list("abcdeü"), "certainty": 0.8, **plain},
        "head-regression": {"task": "regression", **plain},
    }.items():
        data = vectors(120) if name == "head-probe" else vectors(80)[0]
        keep(name, guard_of("mlp", **options).fit(data), "mlp", "vectors")
    guard = guard_of("mlp", precision="bfloat16", detector="energy").fit(vectors(80))
    # Kernels differ between processors by a last bit, which here is nearly 1%.
    keep("precision-bfloat16", guard, "mlp", "vectors", tolerance=0.03)

    normalise = transforms.Normalize([0.5] * 3, [0.125] * 3)
    steps = [transforms.Resize(9), transforms.CenterCrop(8), transforms.ToTensor(), normalise]
    recipe = transforms.Compose(steps)
    # Nearest neighbours, since its smooth filters round differently from one CPU to another.
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16}, resample=0)
    for name, model, options in (
        ("preprocess-recipe", "cnn", {"preprocess": recipe}),
        ("preprocess-recipe-draft", "cnn", {"preprocess": recipe, "fast_decoding": True}),
        ("preprocess-timm", "grey-cnn", {}),
        ("preprocess-hub-pooling-pooler", "resnet", {"preprocess": processor}),
    ):
        keep(name, guard_of(model, **options, **plain).fit(pictures(80)), model, "pictures")
    assert CASES["preprocess-recipe"]["score"] != CASES["preprocess-recipe-draft"]["score"]
    for kind, model, data, rows in (
        ("image", "cnn", pictures(80), "pictures"),
        ("text", "mlp", texts(80)[0], "texts"),
    ):
        guard = guard_of(model, preprocess=user_code.FUNCTIONS[kind], **plain).fit(data)
        keep(f"preprocess-{kind}-function", guard, model, rows, function=kind)


def keep_adapters():
    # Rates and filters under which a few batches leave a state that shows in the logits.
    eager = {"lr": 0.02}
    unfiltered = eager | {"entropy_limit": 1.0}
    options = {
        "cotta": eager | {"augmentations": 2, "teacher_momentum": 0.8},
        "deyo": unfiltered | {"min_plpd": 0.0, "grid": 2},
        "eata": unfiltered | {"beta": 1.0},
        "foa": {"prompts": 1, "population": 4},
        "memo": eager | {"augmentations": 2},
        "norm-stats": {"min_rows": 48},
        "note": eager | {"capacity": 16, "refresh": 0.2},
        "sar": unfiltered | {"lr": 0.2, "restart_below": 1e-6},
        "t3a": {"supports": 8},
        **dict.fromkeys(("nctta", "surgeon"), unfiltered),
        **dict.fromkeys(("roid", "shot", "tent"), eager),
    }
    for name, kind in adapters.registry.classes().items():
        if name != "auto":
            model = {"foa": "vit", "t3a": "mlp"}.get(name, "cnn")
            normal, shifted, rows = setting(model)
            guard = guard_of(model, detector="mahalanobis", adapter=kind(**options.get(name, {})))
            guard.fit(normal(80))(shifted(88, 1))
            keep(f"adapter-{name}", guard, model, rows)

    guard = guard_of("mlp", detector="mahalanobis", adapter="neo").fit(vectors(80))
    guard(shifted_vectors(64, 1))
    guard.adapter.frozen = True
    keep("neo-calibrated", guard.calibrate(shifted_vectors(60, 2)), "mlp", "shifted-vectors")
    assert all(CASES["neo-calibrated"]["calibrated"])
    guard = guard_of("mlp", detector=None, adapter="neo")
    guard(shifted_vectors(64, 1))
    keep("neo-unfitted", guard, "mlp", "shifted-vectors")
    keep("bare-unfitted", guard_of("mlp", detector=None), "mlp", "vectors")


def keep_streams():
    def drifted(model, rows, escalate=False, **options):
        normal, shifted, _ = setting(model)
        guard = guard_of(model, adapter=adapters.AutoAdapter(escalate=escalate), **options)
        guard.fit(normal(160))(shifted(rows, 1))
        return guard

    for name, model, route, rows, options in (
        ("source-on-trial", "mlp", "source", 80, {}),
        ("source", "mlp", "source", 224, {}),
        ("norms-on-trial", "cnn", "norms", 112, {}),
        ("norms", "cnn", "norms", 224, {}),
        # The gradient route opens as the trial ends, which here is within the next rows.
        ("gradient-on-trial", "cnn", "norms", 128, {"escalate": True}),
        ("gradient", "cnn", "gradient", 224, {"escalate": True}),
        ("no-detector", "mlp", "source", 80, {"detector": None}),
        ("mahalanobis", "mlp", "source", 80, {"detector": "mahalanobis"}),
    ):
        guard = drifted(model, rows, **options)
        found = guard.adapter.remedy.route, guard.adapter.episode.on_trial
        assert found == (route, rows < 200), (name, found)
        keep(f"auto-{name}", guard, model, setting(model)[2])
        if name == "gradient-on-trial":
            guard(user_code.rows(ROOT, setting(model)[2]))
            assert guard.adapter.remedy.route == "gradient"
    for route, model in (("source", "mlp"), ("norms", "cnn"), ("gradient", "cnn")):
        guard = drifted(model, 224, escalate=route == "gradient")
        guard.calibrate(setting(model)[1](60, 2))
        assert guard.adapter.baseline.route == route
        keep(f"auto-{route}-calibrated", guard, model, setting(model)[2])
    keep("auto-fresh", drifted("mlp", 0), "mlp", "shifted-vectors")

    guard = guard_of("mlp").fit(vectors(120))
    guard(vectors(48, 1)[0])
    keep("drift-calm", guard, "mlp", "vectors")
    guard(shifted_vectors(64, 2))
    assert guard.drift.alarm and guard.drift.ongoing
    keep("drift-alarm", guard, "mlp", "shifted-vectors")
    for name, adapter in (("server", None), ("server-auto", "auto")):
        guard = guard_of("mlp", adapter=adapter).fit(vectors(160))
        keep(name, guard, "mlp", "shifted-vectors", stream=shifted_vectors(80, 1))


def require_every_part():
    manifests = "".join(path.read_text() for path in ROOT.rglob("guard.json"))
    missing = set(Part.kinds) - set(re.findall(r'"part": "([^"]+)"', manifests))
    assert missing == NEVER_SAVED, missing ^ NEVER_SAVED


def pack():
    shutil.rmtree(ROOT / "scratch")
    (ROOT / "cases.json").write_text(json.dumps(CASES, sort_keys=True))
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        for path in sorted(filter(Path.is_file, ROOT.rglob("*"))):
            entry = zipfile.ZipInfo(path.as_posix())  # without a date
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 9)
    print(f"{len(CASES)} guards in {ARCHIVE.stat().st_size:,} bytes")


def main():
    assert saving.FORMAT == 1, "Run this with commit ad42b21."
    hf.logging.disable_progress_bar()
    with TemporaryDirectory() as folder, chdir(folder):
        write_rows()
        write_modules()
        write_transformers()
        keep_streams()
        keep_adapters()
        keep_feature_detectors()
        keep_text()
        keep_models()
        require_every_part()
        pack()


if __name__ == "__main__":
    main()
