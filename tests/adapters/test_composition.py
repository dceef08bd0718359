"""How `auto` chooses among its remedies, for which rows, and what becomes of the result."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.adapters import Spectrum
from shiftguard.drift.monitor import DriftMonitor

from helpers import assert_same_verdicts, blobs, generator, image_model, images

PIXELS, TRUTH = images(1400, seed=1)


def hazy(rows):
    return 0.25 * rows + 1.5


def blurred(rows):
    return 0.5 * F.avg_pool2d(rows, 5, 1, 2) - 1


@pytest.fixture(scope="module", params=["cnn", "group-norm"])
def fitted(request):
    model = image_model(request.param)
    return model, sg.Guard(model, adapter="auto").fit(images(400))


@pytest.fixture(scope="module")
def settled(fitted):
    guard = copy.deepcopy(fitted[1])
    guard(hazy(PIXELS[:900]))
    assert guard.adapter.episode.settled
    return fitted[0], guard


def right(guard, rows, truth, batch=64):
    return (torch.cat([guard(part).label for part in rows.split(batch)]) == truth).float()


@pytest.mark.parametrize(("batch", "one_in"), [(64, 4), (1, 4), (64, 2)])
def test_only_the_shifted_rows_of_a_mixed_stream_are_corrected(fitted, batch, one_in):
    (model, guard), clean = copy.deepcopy(fitted), torch.arange(400) % one_in == 0
    rows = torch.where(clean[:, None, None, None], PIXELS[:400], hazy(PIXELS[:400]))
    logits = torch.cat([guard(part).logits for part in rows.split(batch)])
    torch.testing.assert_close(logits[clean], model(rows[clean]), atol=1e-4, rtol=1e-4)
    late = ~clean & (torch.arange(400) >= 200)
    assert (model(rows).argmax(1) == TRUTH[:400])[late].float().mean() < 0.7
    assert (logits.argmax(1) == TRUTH[:400])[late].float().mean() > 0.9


def test_a_single_row_that_the_monitor_reads_takes_no_gradient_too(fitted, monkeypatch):
    guard, work = copy.deepcopy(fitted[1]), []
    update, grad = DriftMonitor.update, torch.autograd.grad

    def watched(self, observed, *rest):
        work[-1] |= {"monitor"} if len(observed) else set()
        return update(self, observed, *rest)

    monkeypatch.setattr(DriftMonitor, "update", watched)
    monkeypatch.setattr(
        torch.autograd, "grad", lambda *x, **y: work[-1].add("gradient") or grad(*x, **y)
    )
    for row in hazy(PIXELS[:450]).split(1):
        work.append(set())
        guard(row)
    trained = [at for at, x in enumerate(work) if "gradient" in x]
    burst = work[trained[0] : trained[-1]]
    assert {"monitor"} in burst and {"monitor", "gradient"} not in burst


def test_vectors_are_told_apart_by_their_features():
    (features, labels, head), (rows, truth, _) = (blobs(900, 8, 48, seed) for seed in (0, 1))
    clean = torch.arange(900) % 4 == 0
    rows = rows + 4 * (head.weight[0] - head.weight.mean(0)) * ~clean[:, None]
    found = right(sg.Guard(head, adapter="auto").fit((features, labels)), rows, truth)
    plain = (head(rows).argmax(1) == truth).float()
    assert found[clean].mean() >= plain[clean].mean() - 0.01
    assert found[~clean].mean() > 0.9 > 0.75 > plain[~clean].mean()


def test_a_frozen_correction_is_a_function_of_the_row(settled):
    _, guard = copy.deepcopy(settled)
    first = guard(hazy(PIXELS[900:964]))
    guard(hazy(PIXELS[964:]))
    assert_same_verdicts(first, guard(hazy(PIXELS[900:964])), tolerance=1e-6)
    assert "froze" in guard.adapter.actions[-1] and "spectrum" in guard.adapter.actions[1]


def test_clean_rows_are_left_alone_at_once_and_a_returning_shift_is_not_learnt_again(settled):
    model, guard = copy.deepcopy(settled)
    torch.testing.assert_close(guard(PIXELS[:64]).logits, model(PIXELS[:64]), atol=1e-4, rtol=1e-4)
    assert guard(PIXELS[64:]).calibrated[-100:].all() and not guard.drift.ongoing
    assert right(guard, hazy(images(128, seed=5)[0]), images(128, seed=5)[1])[64:].mean() > 0.9
    assert "came back" in guard.adapter.actions[-1] and guard.adapter.episode.settled


def test_another_shift_is_learnt_afresh(settled):
    _, guard = copy.deepcopy(settled)
    assert right(guard, blurred(PIXELS[900:]), TRUTH[900:])[200:].mean() > 0.85
    assert any("afresh" in sentence for sentence in guard.adapter.actions)


@pytest.mark.parametrize("label", range(4))
def test_one_class_gets_no_burst_and_no_centring(fitted, label):
    (model, guard), rows = copy.deepcopy(fitted), 0.6 * PIXELS[label == TRUTH]
    plain = (model(rows).argmax(1) == label).float().mean()
    assert right(guard, rows, label).mean() >= plain - 0.02
    treatment = guard.adapter.present
    assert not (treatment.correction.weights or treatment.centring)


def test_a_remedy_that_harms_is_dropped(fitted, monkeypatch):
    learn = Spectrum.learn

    def wrecking(self, inputs):
        learn(self, inputs)
        if self.correction.filter:
            self.correction.filter.gain *= 0.01

    monkeypatch.setattr(Spectrum, "learn", wrecking)
    _, guard = copy.deepcopy(fitted)
    assert right(guard, 0.5 * PIXELS[:400], TRUTH[:400])[128:].mean() > 0.9
    assert "dropped the remedy spectrum" in guard.adapter.actions[1]


def test_unknown_inputs_teach_it_nothing(fitted):
    _, guard = copy.deepcopy(fitted)
    patterns = F.interpolate(torch.randn(450, 3, 4, 4, generator=generator(7)), 16)
    rows, plain = PIXELS[:900].clone(), guard.without_adapter()
    rows[::2] = patterns + torch.randn(450, 3, 16, 16, generator=generator(8))
    assert_same_verdicts(plain(rows), guard(rows))
    assert guard.drift.alarm


@pytest.mark.parametrize("rows", [20, 50, 110, 150, 260, 420])
def test_saving_at_any_stage_changes_nothing_and_keeps_no_input(fitted, rows, tmp_path):
    model, guard = copy.deepcopy(fitted)
    guard(hazy(PIXELS[:rows]))
    guard.save(tmp_path, stream=True)
    assert_same_verdicts(sg.load(tmp_path, model)(hazy(PIXELS[-80:])), guard(hazy(PIXELS[-80:])))
    saved = next(tmp_path.glob("*.safetensors")).read_bytes()
    for row in (*hazy(PIXELS[:rows]), *images(400)[0][:20]):
        assert row[0, 0].numpy().tobytes() not in saved


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_frozen_correction_is_exported_with_its_gate(settled, calibrated, tmp_path):
    _, guard = copy.deepcopy(settled)
    rows = torch.cat([hazy(PIXELS[-12:]), PIXELS[-4:]])
    if calibrated:
        guard.calibrate(hazy(images(300, seed=3)[0])).reset()
    guard.export(tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    logits, score = map(torch.tensor, session.run(["logits", "score"], {"input": rows.numpy()}))
    verdict = guard(rows)
    torch.testing.assert_close(logits, verdict.logits, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(score, verdict.score, atol=1e-2, rtol=1e-2)
    assert (verdict.label == TRUTH[[*range(-12, 0), *range(-4, 0)]]).sum() >= 15


def test_it_is_not_exported_while_it_learns(fitted, tmp_path):
    _, guard = copy.deepcopy(fitted)
    for _ in range(2):
        with pytest.raises(sg.UnsoundError, match="before it has frozen"):
            guard.export(tmp_path / "guard.onnx")
        guard(hazy(PIXELS[:100]))


def test_an_adapted_module_keeps_its_output_in_a_mixed_batch():
    class Both(nn.Sequential):
        def forward(self, x):
            return {"logits": super().forward(x), "peak": x.flatten(1).amax(1)}

    model, clean = Both(*image_model()), torch.arange(64) % 4 == 0
    adapted = sg.adapt(model, "auto", held_out=images(400)[0])
    for rows, truth in zip(PIXELS[:320].split(64), TRUTH.split(64), strict=False):
        output = adapted(torch.where(clean[:, None, None, None], rows, hazy(rows)))
        correct = output["logits"].argmax(1) == truth
        torch.testing.assert_close(output["peak"][clean], model(rows)["peak"][clean])
    assert correct.float().mean() > 0.9


def test_a_model_that_passes_no_gradient_goes_on_without_the_burst():
    class Detached(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                return super().forward(x)

    guard = sg.Guard(Detached(*image_model()), adapter="auto").fit(images(400))
    assert right(guard, hazy(PIXELS[:500]), TRUTH[:500])[128:].mean() > 0.9
    assert any("no gradient" in sentence for sentence in guard.adapter.actions)


@pytest.mark.parametrize("name", ["auto", "spectrum", "covariance"])
@pytest.mark.parametrize("fault", [lambda x: 255 * x, torch.zeros_like])
def test_a_blank_row_or_one_in_other_units_teaches_nothing(name, fault):
    guard = sg.Guard(image_model(), adapter=name).fit(images(400))
    rows = hazy(PIXELS[:300])
    expected = right(guard, rows, TRUTH[:300])[200:].mean()
    guard.reset()
    for some in rows[:200].split(8):
        guard(torch.cat([some, fault(some[:1])]))
    assert right(guard, rows[200:], TRUTH[200:300]).mean() >= expected - 0.02 > 0.6


def test_aligning_one_class_into_many_is_not_taken_for_a_cure():
    """With BatchNorm on vectors, alignment makes any stream's answers look balanced."""
    features, labels, head = blobs(2400, classes=8, width=48)
    norm = nn.BatchNorm1d(48, momentum=1)
    norm(features)
    norm.weight.data, norm.bias.data = features.std(0), features.mean(0)
    model = nn.Sequential(norm, head).eval()
    guard = sg.Guard(model, adapter="auto").fit(features[:400])
    for label in range(8):
        guard.reset()
        rows = 0.7 * features[400:][labels[400:] == label]
        plain = (model(rows).argmax(1) == label).float().mean()
        assert right(guard, rows, label).mean() >= plain - 0.02
