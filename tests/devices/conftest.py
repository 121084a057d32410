import os

import torch

# Registering the simulator lasts for the process, so test_simulator.py gives it one of its own.
if not (torch.cuda.is_available() or os.environ.get("FW_PLUGINS_SIMULATOR")):
    collect_ignore = ["accelerator"]
