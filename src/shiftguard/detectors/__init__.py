"""Out-of-distribution detectors. `names()` lists what `Guard(detector=...)` takes."""

from shiftguard.core import Reference
from shiftguard.detectors.adascale import AdaScale
from shiftguard.detectors.ap_ood.detector import APOOD
from shiftguard.detectors.ash import ASH
from shiftguard.detectors.auto.detector import AutoDetector
from shiftguard.detectors.base import Detector, registry
from shiftguard.detectors.dice import DICE
from shiftguard.detectors.energy import Energy
from shiftguard.detectors.entropy import Entropy
from shiftguard.detectors.fdbd import FDBD
from shiftguard.detectors.fold import Fold
from shiftguard.detectors.gaia import GAIA
from shiftguard.detectors.gen import GEN
from shiftguard.detectors.gradpca.detector import GradPCA
from shiftguard.detectors.knn import KNN
from shiftguard.detectors.mahalanobis import Mahalanobis, MahalanobisPlusPlus, RelativeMahalanobis
from shiftguard.detectors.max_logit import MaxLogit
from shiftguard.detectors.mcm import MCM
from shiftguard.detectors.mean_pooled import MeanPooled
from shiftguard.detectors.msp import MSP
from shiftguard.detectors.nci import NCI
from shiftguard.detectors.nnguide import NNGuide
from shiftguard.detectors.odin import ODIN
from shiftguard.detectors.patchcore.detector import PatchCore
from shiftguard.detectors.perplexity import Perplexity
from shiftguard.detectors.react import ReAct
from shiftguard.detectors.scale import Scale
from shiftguard.detectors.vim import ViM
from shiftguard.detectors.with_encoder import WithEncoder

names = registry.names

__all__ = [
    "APOOD",
    "ASH",
    "DICE",
    "FDBD",
    "GAIA",
    "GEN",
    "KNN",
    "MCM",
    "MSP",
    "NCI",
    "ODIN",
    "AdaScale",
    "AutoDetector",
    "Detector",
    "Energy",
    "Entropy",
    "Fold",
    "GradPCA",
    "Mahalanobis",
    "MahalanobisPlusPlus",
    "MaxLogit",
    "MeanPooled",
    "NNGuide",
    "PatchCore",
    "Perplexity",
    "ReAct",
    "Reference",
    "RelativeMahalanobis",
    "Scale",
    "ViM",
    "WithEncoder",
    "names",
    "registry",
]
