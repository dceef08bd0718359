import json

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms

import shiftguard as sg
from shiftguard.modalities.image.recipe import ImageRecipe, as_recipe

from helpers import as_picture, blobs, image_model, images, text_model, texts, tokenizer

PICTURES = [as_picture(x).resize((90, 70)) for x in images(10)[0]]
TEXTS = texts(12)[0]


def judge(model, data, **options):
    return sg.Guard(model, detector=None, **options)(data)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_timm_models_bring_their_preprocessing_and_classes(name):
    model = timm.create_model(name).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    guard = sg.Guard(model, detector=None)
    assert_close(guard(PICTURES).logits, model(torch.stack(list(map(transform, PICTURES)))))
    assert guard.classes[0] == "tench, Tinca tinca"


def test_a_timm_folder_loads_by_name(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2).eval()
    timm.models._hub.save_for_hf(model, tmp_path, model_config={"label_names": ["no", "yes"]})
    verdict = judge(tmp_path, PICTURES)
    assert_close(verdict.logits, judge(model, PICTURES).logits)
    assert set(verdict.label_name) <= {"no", "yes"}


def test_torchvision_weights_give_preprocessing_and_classes():
    model, weights = (
        torchvision.models.resnet18().eval(),
        torchvision.models.ResNet18_Weights.DEFAULT,
    )
    guard = sg.Guard(model, detector=None, preprocess=weights)
    expected = model(torch.stack(list(map(weights.transforms(), PICTURES[:2]))))
    assert_close(guard(PICTURES[:2]).logits, expected)
    assert guard.classes[1] == "goldfish" and guard.model.twin is not None


@pytest.mark.parametrize("size", [(90, 70), (33, 101), (12, 15)])
@pytest.mark.parametrize("resize", [[transforms.Resize(41)], [transforms.Resize((30, 50))], []])
def test_a_recipe_equals_its_transform(size, resize):
    steps = [transforms.CenterCrop(24), transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
    transform, picture = transforms.Compose(resize + steps), PICTURES[0].resize(size)
    assert torch.equal(torch.from_numpy(as_recipe(transform).decode(picture)), transform(picture))


def test_drafting_changes_a_large_jpeg_only_slightly(tmp_path):
    PICTURES[0].resize((900, 700), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg")
    exact, draft = (
        ImageRecipe([64], [64, 64], "bicubic", [0], [1], draft).decode(tmp_path / "large.jpg")
        for draft in (False, True)
    )
    assert 0 < abs(exact - draft).mean() < 0.01


def test_a_transformers_image_classifier_loads_from_a_folder(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label={0: "cat", 1: "dog"})
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    verdict = judge(tmp_path, PICTURES)
    assert_close(verdict.logits, model(**processor(PICTURES, return_tensors="pt")).logits)
    assert set(verdict.label_name) <= {"cat", "dog"}


@pytest.mark.parametrize("kind", ["classifier", "causal-classifier"])
def test_text_classifiers_give_their_own_logits(kind, tmp_path):
    model, words = text_model(kind), tokenizer()
    model.save_pretrained(tmp_path), words.save_pretrained(tmp_path)
    expected = torch.cat([model(**words(text, return_tensors="pt")).logits for text in TEXTS])
    assert_close(judge(tmp_path, TEXTS).logits, expected)


def test_a_long_text_is_judged_whole():
    first, second = " ".join(["cat"] * 14), " ".join(["red"] * 6)
    logits = judge(
        text_model(), [first, f"{first} {second}", second], preprocess=tokenizer()
    ).logits
    assert_close(logits[1], (16 * logits[0] + 8 * logits[2]) / 24)


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token", "max_tokens", "lasttoken"])
def test_an_encoder_uses_its_declared_pooling(mode, tmp_path):
    model, words = text_model("encoder"), tokenizer()
    model.save_pretrained(tmp_path), words.save_pretrained(tmp_path)
    steps = [{"type": f"models.{x}", "path": x} for x in ("Transformer", "Pooling", "Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    tapped = sg.Guard(tmp_path).model
    features = tapped(tapped.modality.collate(list(map(tapped.modality.decode, TEXTS)))).features
    states = model(**words(TEXTS[3], return_tensors="pt")).last_hidden_state[0]
    pooled = {"me": states.mean(0), "cl": states[0], "ma": states.amax(0), "la": states[-1]}[
        mode[:2]
    ]
    assert_close(features[3].cpu(), pooled / pooled.norm())


def test_an_encoder_with_labels_gets_a_probe_and_without_them_no_labels():
    (data, labels), names = texts(300), ["animal", "colour", "number", "verb"]
    guard = sg.Guard(text_model("encoder"), preprocess=tokenizer())
    verdict = guard.fit((data, [names[x] for x in labels]))(data)
    assert guard.classes == names and (verdict.label.numpy() == labels).mean() > 0.6
    verdict = guard.fit(data)(data[:3])
    assert verdict.label is None and verdict.logits is None and len(verdict.score) == 3


def test_a_probe_replaces_a_head_on_request():
    x, y = images(200)
    guard = sg.Guard(image_model(), head="probe").fit((x, 10 + y // 2))
    assert guard.classes == ["10", "11"] and (guard(x).label == y // 2).float().mean() > 0.9
    with pytest.raises(sg.ShiftguardError, match="needs labels"):
        guard.fit(x)


class Wrapped(nn.Module):
    """The head is neither the last layer to be defined nor the last to be called."""

    def __init__(self, finish, outputs=3):
        super().__init__()
        self.head, self.body, self.side = nn.Linear(8, outputs), nn.Linear(12, 8), nn.Linear(8, 3)
        self.finish = finish

    def logits(self, x):
        return self.head(self.body(x).relu())

    def forward(self, x):
        return self.finish(self.logits(x), self.side(self.body(x)))


@pytest.mark.parametrize(
    ("finish", "scale"),
    [
        (lambda z, side: z, 1),
        (lambda z, side: (z, side), 1),
        (lambda z, side: {"side": side, "logits": z}, 1),
        (lambda z, side: z.log_softmax(1), 1),
        (lambda z, side: z.softmax(1), 1),
        (lambda z, side: z / 2.5, 0.4),
    ],
)
def test_the_head_is_found_by_tracing(finish, scale):
    model, x = Wrapped(finish), torch.randn(5, 12)
    guard = sg.Guard(model, detector=None)
    assert_close(guard(x).logits, scale * model.logits(x))
    assert guard.model.site.path == "head"
    torch.testing.assert_close(sg.adapt(model, "neo")(x), model(x))


def test_a_named_head_overrides_tracing():
    model, x = Wrapped(lambda z, side: z), torch.randn(5, 12)
    assert_close(judge(model, x, head="side").logits, model.side(model.body(x)))
    with pytest.raises(sg.ShiftguardError, match="no layer 'fc'"):
        judge(model, x, head="fc")


@pytest.mark.parametrize("finish", [lambda z, _: z[:, 0], lambda z, _: z.sigmoid()])
def test_a_single_logit_is_read_as_two(finish):
    model, x = Wrapped(finish, outputs=1), torch.randn(200, 12)
    verdict = sg.Guard(model).fit(x)(x)
    assert_close(verdict.logits, torch.cat([torch.zeros(200, 1), model.logits(x)], 1))
    assert_close(sg.adapt(model, "neo")(x[:5]), model(x[:5]))


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_other_heads_refuse_softmax_methods_and_keep_the_default(problem):
    model, data = text_model(problem_type=problem), texts(100)[0]
    with pytest.raises(sg.UnsoundError, match="one class for each input"):
        sg.Guard(model, preprocess=tokenizer(), detector="energy").fit(data)
    verdict = sg.Guard(model, preprocess=tokenizer()).fit(data)(TEXTS)
    assert verdict.label is None and verdict.logits.shape == (12, 4)


@pytest.mark.parametrize("head", [None, "head", "head_dist"])
def test_logits_from_two_heads_are_the_models_own(head):
    model = timm.create_model("deit_tiny_distilled_patch16_224", depth=1, img_size=32).eval()
    x = torch.randn(4, 3, 32, 32)
    assert_close(judge(model, x, head=head).logits, model(x))


class Viewing(nn.Module):
    """Neither channels-last nor folding is right for this one."""

    def __init__(self, view):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3))
        self.norm, self.head, self.view = nn.BatchNorm2d(4), nn.Linear(576, 3), view
        self.norm.running_mean += 1

    def forward(self, x):
        x = self.first(x)
        return self.head(
            self.norm(x).view(len(x), -1) if self.view else (x + self.norm(x)).flatten(1)
        )


@pytest.mark.parametrize("view", [True, False])
def test_speed_tricks_that_would_change_the_result_are_dropped(view):
    model, x = Viewing(view).eval(), images(4)[0]
    assert_close(judge(model, x).logits, model(x))


def test_functions_serve_as_preprocessing():
    words, model = tokenizer(), text_model()
    by_function = judge(
        model, TEXTS, preprocess=lambda x: words(x, padding=True, return_tensors="pt")
    )
    assert_close(by_function.logits, judge(model, TEXTS, preprocess=words).logits)
    to_tensor = transforms.functional.to_tensor
    expected = image_model()(torch.stack(list(map(to_tensor, PICTURES))))
    assert_close(judge(image_model(), PICTURES, preprocess=to_tensor).logits, expected)


def test_files_need_preprocessing():
    with pytest.raises(sg.ShiftguardError, match="preprocess="):
        judge(image_model(), PICTURES)


def test_class_names_must_fit_the_head():
    with pytest.raises(sg.ShiftguardError, match="2 class names"):
        judge(blobs(1)[2], blobs(3)[0], classes=["a", "b"])


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(sg.ShiftguardError, match=r"has no config\.json"):
        sg.Guard(tmp_path)
