"""Scripts in processes of their own: alone, or as ranks under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent


def run(*arguments, ranks=1, **variables):
    launcher = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([str(SUPPORT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(
        [sys.executable, *(launcher if ranks > 1 else []), *map(str, arguments)],
        env={
            **os.environ,
            "PYTHONPATH": path,
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            **variables,
        },
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
