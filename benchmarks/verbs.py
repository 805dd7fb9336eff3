"""Every verb that works on this machine, as a command and as a Python call, small and large.

python benchmarks/verbs.py [--sizes 8,96] [--only check,train]

Slides have 256 tiles, and ResNet-18 is fed 32 px, so that all but the encoder shows. A command is a
new process. The calls share one, as in a notebook, so each pays only for imports that are new.
Each is also run again with nothing to do. The baseline of a verb is a plain script for the same
job, where one is short, and otherwise the start of the libraries that it cannot do without.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from harness import machine, run_python
from made_slides import write_cohort

import pcmil

PLAIN = Path(__file__).with_name("plain_verbs.py")
TRAIN = {"epochs": 3, "seed": 0}


def steps(cohort):
    """A row's name, the verb, its Python name, arguments, settings, options, and baseline."""
    small, test = {"encoder": "resnet18", "input_px": 32}, {"split": "test"}
    mixes, student = TRAIN | {"alpha": "slide-only,balanced"}, TRAIN | {"students": "direct"}
    return [
        ("encoders", "encoders", [], {}, {}, "python"),
        ("check", "check", [cohort], {}, {}, "check"),
        ("extract", "extract", [cohort, "store"], {}, small, "extract"),
        ("export", "export_features", ["store", "h5"], {}, {}, "export"),
        ("import", "import_features", [cohort, "h5", "imported"], {}, {}, "import"),
        ("train", "train", [cohort, "store", "one"], TRAIN, {}, "train"),
        ("sweep", "sweep", ["alpha", cohort, "store", "run"], mixes, {}, "ray"),
        ("report", "report", ["run"], {}, {}, "python"),
        ("predict", "predict", ["run", [cohort, "store"]], {}, test | {"out": "maps"}, "predict"),
        ("compare", "compare", ["run", [cohort, "store"]], {}, test | {"out": "pair"}, "predict"),
        ("register", "register", ["run", "model"], {}, {}, "mlflow"),
        ("distill", "distill", [cohort, "store", "distilled"], student, {}, "ray"),
        ("scout", "scout", ["run", cohort, "store", "distilled"], TRAIN, {}, "train"),
    ]


def command(verb, arguments, settings, options):
    words = [word for each in arguments for word in (each if isinstance(each, list) else [each])]
    words += [f"{key}={value}" for key, value in settings.items()]
    words += [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    return run_python("-m", "pcmil", verb, *words)


def call(name, arguments, keywords):
    start = time.perf_counter()
    getattr(pcmil, name)(*arguments, **keywords)
    return time.perf_counter() - start


def main(options, folder):
    print(f"{machine()}\n\n`pcmil --help`: {run_python('-m', 'pcmil', '--help').seconds:.2f} s\n")
    print("| Verb | Slides | Command, s | Its GB | Again, s | Python, s | Baseline | Its s |")
    print("|---" * 8 + "|")
    for size in map(int, options.sizes.split(",")):
        cohort = write_cohort(folder / str(size), size, 16, 16)
        by_command, by_call = (cohort.with_name(name) for name in ("command", "call"))
        for each in (by_command, by_call):
            each.mkdir()
        for verb, name, arguments, settings, given, baseline in steps(cohort):
            if options.only and verb not in options.only.split(","):
                continue
            os.chdir(by_command)
            first, again = (command(verb, arguments, settings, given) for _ in range(2))
            plain = run_python(PLAIN, baseline, cohort)
            os.chdir(by_call)
            called = call(name, arguments, settings | given)
            cells = [f"`{verb}`", size, f"{first.seconds:.1f}", f"{first.own_peak_gb:.1f}"]
            cells += [
                f"{again.seconds:.1f}",
                f"{called:.1f}",
                plain.output.strip().splitlines()[-1],
            ]
            print(f"| {' | '.join(map(str, cells))} | {plain.seconds:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="8,96", help="numbers of slides, from 8")
    parser.add_argument("--only", help="verbs, with those whose outputs they need")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
