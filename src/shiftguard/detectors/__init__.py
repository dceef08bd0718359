"""Out-of-distribution detectors. `names()` lists what `Guard(detector=...)` takes."""

from shiftguard.detectors.auto import AutoDetector
from shiftguard.detectors.base import Detector, registry
from shiftguard.detectors.fdbd import FDBD
from shiftguard.detectors.fold import Fold
from shiftguard.detectors.gradpca import GradPCA
from shiftguard.detectors.logits import GEN, MSP, Energy, MaxLogit
from shiftguard.detectors.mahalanobis import Mahalanobis, MahalanobisPlusPlus, RelativeMahalanobis
from shiftguard.detectors.reference import Reference

names = registry.names

__all__ = [
    "FDBD",
    "GEN",
    "MSP",
    "AutoDetector",
    "Detector",
    "Energy",
    "Fold",
    "GradPCA",
    "Mahalanobis",
    "MahalanobisPlusPlus",
    "MaxLogit",
    "Reference",
    "RelativeMahalanobis",
    "names",
    "registry",
]
