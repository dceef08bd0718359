"""From a repository to a module with all its weights. Code that comes with a model is never run."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from shiftguard.errors import ShiftguardError, require
from shiftguard.models.repository import ADAPTER_CONFIG, CONFIG, Repository, loading
from shiftguard.models.support import CLASSIFIER, require_supported

# What an encoder of transformers holds and never reads, so that checkpoints often lack it.
UNUSED_BY_ENCODERS = re.compile(r"(^|\.)(pooler\.dense\.|mask_token$)")
# AutoModel would give another class for these, without their last layers or with more.
_OWN_CLASS = re.compile(rf"(T5EncoderModel|WithProjection|^DPR\w+Encoder)$|{CLASSIFIER.pattern}")
_ADAPTED_HEAD = re.compile(r"\.(classifier|score|out_proj|logits_proj)\.weight$")


class Checkpoint(NamedTuple):
    module: nn.Module
    repositories: tuple[Repository, ...]  # the model's, and under an adapter its base model's


def load_checkpoint(
    repository: Repository, as_encoder: bool = False, base_revision: str | None = None
) -> Checkpoint:
    """With `as_encoder`, a less usual head is left out, where it would be loaded or refused."""
    if _is_adapter(repository):
        return _with_adapter(repository, as_encoder, base_revision)
    config = repository.read_json(CONFIG, required=True)
    if "architecture" in config:
        return Checkpoint(_timm_model(repository), (repository,))
    architecture = (config.get("architectures") or [""])[0]
    module, missing = _transformer(repository, architecture, as_encoder)
    if hasattr(module, "generate") and missing == {"lm_head.weight"}:
        module, missing = module.base_model, set()  # an embedding model, saved without it
    _require_whole(repository, module, missing)
    return Checkpoint(module, (repository,))


def _timm_model(repository: Repository) -> nn.Module:
    import timm

    name = repository.name
    place = f"local-dir:{name}" if repository.is_folder else f"hf-hub:{name}@{repository.revision}"
    with loading(name):
        try:
            module: nn.Module = timm.create_model(place, pretrained=True)
        except RuntimeError as error:
            if missing := re.search(r"Missing key\(s\) in state_dict: (.*)", str(error)):
                _require_whole(repository, None, re.findall('"([^"]+)"', missing[1]))
            raise
    return module


def _transformer(
    repository: Repository, architecture: str, as_encoder: bool, **settings: Any
) -> tuple[Any, set[str]]:
    """Also the weights that the checkpoint lacks, which transformers has drawn at random."""
    import transformers as hf

    options = {"revision": repository.revision, "trust_remote_code": False}
    with loading(repository.name):
        config = hf.AutoConfig.from_pretrained(repository.name, **options, **settings)
        declared = getattr(hf, architecture, None)
        is_model = isinstance(declared, type) and issubclass(declared, hf.PreTrainedModel)
        if declared and is_model and not as_encoder:
            require_supported(declared, config, repository.name)
        loader = hf.AutoModel
        if architecture.endswith("ForImageClassification"):
            loader = hf.AutoModelForImageClassification
        elif architecture.endswith("ForSequenceClassification"):
            loader = hf.AutoModelForSequenceClassification
        elif architecture.endswith("ForConditionalGeneration") and config.is_encoder_decoder:
            loader = hf.AutoModelForSeq2SeqLM
        elif architecture.endswith(("ForCausalLM", "LMHeadModel")):
            loader = hf.AutoModelForCausalLM
        elif is_model and _OWN_CLASS.search(architecture) and not as_encoder:
            loader = declared
        module, report = loader.from_pretrained(
            repository.name,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    return module, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _require_whole(repository: Repository, module: Any, missing: Collection[str]) -> None:
    classifies = CLASSIFIER.search(type(module).__name__)
    needed = sorted(x for x in missing if classifies or not UNUSED_BY_ENCODERS.search(x))
    if not needed:
        return
    remedy = "Save the whole trained model again."
    if classifies:
        remedy += " To use its encoder alone, pass AutoModel.from_pretrained(...) of it."
    raise ShiftguardError(
        f"The checkpoint of {repository.name} lacks {', '.join(needed[:3])}"
        f"{f' and {len(needed) - 3} more weights' if needed[3:] else ''}, so the model would "
        f"answer at random. {remedy}"
    )


def _is_adapter(repository: Repository) -> bool:
    if repository.is_folder:  # where a config.json may only name the classes
        whole = ("model*.safetensors", "pytorch_model*.bin")
        weights = (path for pattern in whole for path in Path(repository.name).glob(pattern))
        return bool(repository.find(ADAPTER_CONFIG)) and not any(weights)
    return not repository.find(CONFIG)


def _with_adapter(
    repository: Repository, as_encoder: bool, base_revision: str | None
) -> Checkpoint:
    """A PEFT adapter, on the base model that it names."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise ShiftguardError(
            f"{repository.name} is a PEFT adapter. Run pip install peft."
        ) from error
    config = repository.read_json(ADAPTER_CONFIG, required=True)
    base = _base_of(repository, config, base_revision)
    with loading(repository.name):
        weights = peft.load_peft_weights(repository.name, "cpu", revision=repository.revision)
    architecture = _adapted_architecture(config, base)
    settings: dict[str, Any] = {}
    if CLASSIFIER.search(architecture):
        own = repository.read_json(CONFIG) or {}
        settings = {x: own[x] for x in ("id2label", "problem_type", "pad_token_id") if x in own}
        if "id2label" in settings:
            settings["id2label"] = {int(key): x for key, x in settings["id2label"].items()}
        heads = [weight for key, weight in weights.items() if _ADAPTED_HEAD.search(key)]
        labels = settings.get("id2label") or base.read_json(CONFIG).get("id2label") or ()
        if heads and len(labels) != len(heads[-1]):
            settings["id2label"] = {index: f"LABEL_{index}" for index in range(len(heads[-1]))}
    module, missing = _transformer(base, architecture, as_encoder, **settings)
    missing = {name for name in missing if not any(key.endswith(f".{name}") for key in weights)}
    _require_whole(repository, module, missing)
    with loading(repository.name):
        adapted = peft.PeftModel.from_pretrained(
            module, repository.name, revision=repository.revision, torch_device="cpu"
        )
    return Checkpoint(adapted, (repository, base))


def _base_of(adapter: Repository, config: dict[str, Any], revision: str | None) -> Repository:
    name = config.get("base_model_name_or_path") or ""
    require(
        name,
        f"The adapter in {adapter.name} names no base model. Load it with PEFT, and pass that.",
    )
    beside = Path(adapter.name).parent / Path(name).name
    if (
        adapter.is_folder
        and Path(name).is_absolute()
        and not Path(name).is_dir()
        and beside.is_dir()
    ):
        name = beside  # the two were moved together
    return Repository.open(name, revision or config.get("revision"))


def _adapted_architecture(config: dict[str, Any], base: Repository) -> str:
    """The class that the adapter was trained on, or the ending of its name."""
    by_task = {
        "SEQ_CLS": "ForSequenceClassification",
        "CAUSAL_LM": "ForCausalLM",
        "SEQ_2_SEQ_LM": "ForConditionalGeneration",
        "FEATURE_EXTRACTION": "Model",
        "TOKEN_CLS": "BertForTokenClassification",  # any class of its kind has it refused
        "QUESTION_ANS": "BertForQuestionAnswering",
    }
    named = (config.get("auto_mapping") or {}).get("base_model_class")
    declared = (base.read_json(CONFIG, required=True).get("architectures") or [""])[0]
    return str(by_task.get(config.get("task_type") or "") or named or declared)
