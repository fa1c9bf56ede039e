"""Run a package that calls ONNX Runtime on tunecli instead, without changing the package.

    pip install magika rapidocr
    python examples/swap_onnxruntime.py magika
    python examples/swap_onnxruntime.py rapidocr

Both packages bring their models with them. Each is run once with ONNX Runtime and once with the
module swapped, and the results are compared. The swap is the two lines in `main`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINES = ("Invoice 2041-7", "Three boxes of paper", "Total due: 118.50")


def magika():
    """Tells each file's type from its content."""
    from magika import Magika

    model = Magika()
    files = [ROOT / name for name in ("README.md", "pyproject.toml", "examples/c/run_model.c")]
    return lambda: [str(result.output.label) for result in model.identify_paths(files)]


def rapidocr():
    """Finds, turns and reads lines of text, with three models."""
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (640, 240), "white")
    for index, line in enumerate(LINES):
        ImageDraw.Draw(page).text((30, 30 + 64 * index), line, "black", font_size=32)
    model = RapidOCR(params={"Global.log_level": "error"})
    return lambda: list(model(page).txts)


def timed(work):
    result, times_s = work(), []
    for _ in range(5):
        started = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - started)
    return {"result": result, "median_s": statistics.median(times_s)}


def main():
    packages = {"magika": magika, "rapidocr": rapidocr}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("package", choices=packages)
    parser.add_argument("--only", choices=["onnxruntime", "tunecli"])
    arguments = parser.parse_args()
    if arguments.only == "tunecli":
        import tunecli

        sys.modules["onnxruntime"] = tunecli
    if arguments.only:
        print(json.dumps(timed(packages[arguments.package]())))
        return
    results = []
    for module in ("onnxruntime", "tunecli"):
        command = [sys.executable, __file__, arguments.package, "--only", module]
        run = json.loads(subprocess.check_output(command))
        print(f"{module:12}{1e3 * run['median_s']:8.1f} ms  {run['result']}")
        results.append(run["result"])
    sys.exit("the results differ" if results[0] != results[1] else None)


if __name__ == "__main__":
    main()
