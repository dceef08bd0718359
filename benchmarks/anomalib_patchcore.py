"""anomalib's PatchCore with its defaults, for inspection.py. It runs in an environment of its own.

Usage: python anomalib_patchcore.py JOB.pt, where the job's results replace the job.
"""

import io
import sys
import time

import torch
from anomalib.models import Patchcore
from PIL import Image
from torchvision.transforms.v2 import functional as F


def main(path):
    job = torch.load(path, weights_only=False)
    torch.manual_seed(0)
    module = Patchcore(backbone=job["backbone"])
    transform = Patchcore.configure_pre_processor((224, 224)).transform

    def batches(files):
        for start in range(0, len(files), 32):
            images = (Image.open(io.BytesIO(x)).convert("RGB") for x in files[start : start + 32])
            yield torch.stack([transform(F.pil_to_tensor(x) / 255) for x in images])

    start = time.perf_counter()
    module.model.train()
    module.model.feature_extractor.eval()
    for batch in batches(job["normal"]):
        module.model(batch)
    module.fit()
    fitted = time.perf_counter()
    found = [module.model.eval()(batch) for batch in batches(job["test"])]
    results = {"fit": fitted - start, "score": time.perf_counter() - fitted}
    results["scores"] = torch.cat([x.pred_score for x in found])
    results["heatmaps"] = torch.cat([x.anomaly_map[:, 0] for x in found])
    torch.save(results, path)


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
