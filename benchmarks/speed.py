"""Every speed and memory target, as ratios from one run. Keep the machine quiet meanwhile."""

import speed_adapters
import speed_detectors
import speed_features
import speed_pipeline
import speed_runtimes
import speed_server
import speed_text

from common import run_parts

if __name__ == "__main__":
    modules = (
        speed_pipeline,
        speed_runtimes,
        speed_features,
        speed_detectors,
        speed_adapters,
        speed_text,
        speed_server,
    )
    run_parts(__doc__, {name: part for x in modules for name, part in x.PARTS.items()})
