"""`pcmil predict --fast` beside full prediction, from slides to maps, on a cohort's test split.

python benchmarks/zoom.py MODEL COHORT [--outlines DIR]

MODEL needs its scout. Regions are labelled by the usual rule, from the outlines in DIR or else the
cohort's own, and both sides are scored on their `decision`.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from harness import machine, run_python
from sklearn.metrics import recall_score

import pcmil
from pcmil.mil.bags import make_bags, read_tiles, require_shards
from pcmil.mil.regions import RegionRule
from pcmil.mil.tasks.binary import Binary
from pcmil.storage import file_name
from pcmil.workflows.comparison import with_outlines


def scores(out, truth):
    """Balanced accuracy and sensitivity, on slides and then at 2 mm."""
    slides = pd.read_csv(out / "predictions.csv", dtype={"slide_id": str}).set_index("slide_id")
    calls = {"slide": [], "2mm": []}
    for each in truth:
        name, bags = each.slide.slide_id, each.bags["2mm"]
        regions = pd.read_csv(out / "regions" / f"{file_name(name)}.csv").query("context == '2mm'")
        decisions = regions.set_index(["column", "row"])["decision"]
        calls["slide"].append((each.label, slides["decision"][name]))
        calls["2mm"] += [
            (y, decisions[tuple(at)]) for y, at in zip(bags.labels, bags.regions, strict=True)
        ]
    for pairs in calls.values():
        recalls = recall_score(
            *zip(*((y, d == "cancer") for y, d in pairs), strict=True), average=None
        )
        yield f"{100 * recalls.mean():.1f} ({100 * recalls[1]:.1f}) of {len(pairs)}"


def main(options, folder):
    given = ["-m", "pcmil", "predict", options.model, options.cohort, "--split", "test", "--out"]
    costs = {"fast": run_python(*given, folder / "fast", "--fast")}
    costs["full"] = run_python(*given, folder / "full")
    store = pcmil.Store(folder / "full" / "predicted-features")
    slides = [s for s in pcmil.Cohort.read(options.cohort) if s.slide_id in store.slide_ids]
    slides = with_outlines(slides, options.outlines)
    tiles, _ = read_tiles(slides, store, require_shards(slides, store), Binary())
    truth = [make_bags(each, RegionRule(), Binary()) for each in tiles]
    header = "Seconds | Speed-up | Tiles at 20x | Slide: balanced accuracy (sensitivity) | 2 mm"
    print(f"{machine()}\n\n| | {header} |\n{'|---' * 6}|")
    for name in ("full", "fast"):
        table, seconds = pd.read_csv(folder / name / "predictions.csv"), costs[name].seconds
        zoomed = table.get("zoomed_tiles", table["tiles"]).sum()
        cells = [name, f"{seconds:.0f}", f"{costs['full'].seconds / seconds:.1f}x"]
        cells += [
            f"{zoomed:,} ({zoomed / table['tiles'].sum():.1%})",
            *scores(folder / name, truth),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("cohort")
    parser.add_argument("--outlines", type=Path)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
