"""Peak memory and seconds of `fw-plugins evaluate` as the data grows. Linux only.

The larger sets repeat the same 1,000 images, so they say nothing about accuracy.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from reference import header, row, timed, zoo

# getrusage would count the parent's memory too.
MEASURED = "from fw_plugins.cli.main import main; main(); print(open('/proc/self/status').read())"


def model():
    return zoo().load_model("cifar_cnn")[0]


def main():
    x, y = zoo().load_data("cifar10", 1000)
    header("Images", "Peak memory, MB", "Seconds in all", "Seconds of search")
    with TemporaryDirectory() as folder:
        for copies in (1, 3, 10):
            data, out = Path(folder, f"{copies}.npz"), Path(folder, str(copies))
            np.savez(data, x=np.tile(x, (copies, 1, 1, 1)), y=np.tile(y, copies))
            flags = ["--model", f"{__file__}:model", "--data", data, "--eps", "4/255", "--out", out]
            command = [sys.executable, "-c", MEASURED, "evaluate", *flags]
            done, seconds = timed(
                subprocess.run, command, capture_output=True, text=True, check=True
            )
            peak = int(re.findall(r"VmHWM:\s*(\d+)", done.stdout)[0])
            searched = json.loads((out / "report.json").read_text())["seconds"]
            row(1000 * copies, peak // 1024, f"{seconds:.1f}", f"{searched:.1f}")


if __name__ == "__main__":
    main()
