"""The speed benchmarks, one after another, as one Markdown page. Keep the machine quiet.

python benchmarks/suite.py cpu COHORT STORE [--only verbs,reading] [--cucim PYTHON]
                           [--lazyslide PYTHON] [--torchmil FOLDER] [--model RUN]
python benchmarks/suite.py gpu COHORT [--scratch /dev/shm]

COHORT has JPEG slides, labels and outlines, and STORE is its 20x features. Each peer is
installed apart, as docs/performance.md says. RUN has a scout. The GPU's rows need no Ray.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import pcmil


def given(option, value):
    return [option, value] if value else []


def cpu_parts(options):
    cohort, store = options.cohort, options.store
    lazyslide = given("--lazyslide", options.lazyslide)
    return {
        "verbs": ["verbs.py"],
        "reading": [
            "reading.py",
            pcmil.Cohort.read(cohort).slides[0].path,
            *given("--cucim", options.cucim),
        ],
        "extraction": ["extraction.py", cohort, "--slides", 12, *lazyslide],
        "vit": ["vit.py"],
        "biopsies": ["scale.py", "biopsies", 1000],
        "sweep": ["sweep_on_cpu.py", cohort, store],
        "backbones": ["backbones.py", *given("--peer-python", options.torchmil)],
        "many-slides": ["scale.py", "slides", 1500, 15000],
        "many-trials": ["scale.py", "trials", 100, 1000],
        "prediction": ["prediction.py"],
        "report": ["report.py"],
    } | ({"zoom": ["zoom.py", options.model, cohort]} if options.model else {})


def gpu_parts(options):
    uni2 = ["--encoder", "uni2-h", "--random-weights", "--no-ray"]
    return {
        "extraction": ["extraction.py", options.cohort, "--slides", 70, *uni2],
        "sweep": ["sweep.py", *given("--scratch", options.scratch)],
    }


def main(options):
    parts = {"cpu": cpu_parts, "gpu": gpu_parts}[options.device](options)
    wanted, failed = options.only.split(",") if options.only else list(parts), []
    if unknown := set(wanted) - set(parts):
        sys.exit(f"--only names {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    for name in wanted:
        script, *words = map(str, parts[name])
        print(f"## {name}\n\n`python benchmarks/{' '.join([script, *words])}`\n", flush=True)
        start = time.perf_counter()
        if subprocess.run([sys.executable, Path(__file__).with_name(script), *words]).returncode:
            failed.append(name)
        print(f"\nThis took {time.perf_counter() - start:.0f} s.\n", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("cohort")
    parser.add_argument("store", nargs="?")
    for option in ("only", "cucim", "lazyslide", "torchmil", "model", "scratch"):
        parser.add_argument(f"--{option}")
    main(parser.parse_args())
