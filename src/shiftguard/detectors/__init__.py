"""Out-of-distribution detectors. `names()` lists what `Guard(detector=...)` takes."""

from shiftguard.detectors.ap_ood import APOOD
from shiftguard.detectors.auto import AutoDetector
from shiftguard.detectors.base import Detector, registry
from shiftguard.detectors.fdbd import FDBD
from shiftguard.detectors.fold import Fold
from shiftguard.detectors.gaia import GAIA
from shiftguard.detectors.gradpca import GradPCA
from shiftguard.detectors.likelihood import Entropy, Perplexity
from shiftguard.detectors.logits import GEN, MSP, Energy, MaxLogit
from shiftguard.detectors.mahalanobis import Mahalanobis, MahalanobisPlusPlus, RelativeMahalanobis
from shiftguard.detectors.mean_pooled import MeanPooled
from shiftguard.detectors.nci import NCI
from shiftguard.detectors.neighbours import KNN, NNGuide
from shiftguard.detectors.perturbed import ODIN, AdaScale
from shiftguard.detectors.reference import Reference
from shiftguard.detectors.reshaped import ASH, DICE, ReAct, Scale
from shiftguard.detectors.vim import ViM

names = registry.names

__all__ = [
    "APOOD",
    "ASH",
    "DICE",
    "FDBD",
    "GAIA",
    "GEN",
    "KNN",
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
    "Perplexity",
    "ReAct",
    "Reference",
    "RelativeMahalanobis",
    "Scale",
    "ViM",
    "names",
    "registry",
]
