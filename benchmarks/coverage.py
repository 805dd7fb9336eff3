"""How often the report's 95% intervals hold the truth, on simulated patients.

python benchmarks/coverage.py [--repeats 1000] [--patients 16 40 100 400] [--seed 1]

Half the patients have cancer, in 60% of their regions. Each has one slide and 2 + Poisson(4)
regions. Two models score a bag as ±d/2 plus standard normal noise, of which half the variance is
the patient's, and 70% is shared by the models. So every true score has a closed form. Scores are of
the regions; the mean is of the regions' score and the slides', as in a report's opening.
"""

import argparse
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from pcmil.evaluation.binary import binary_metrics
from pcmil.evaluation.bootstrap import RESAMPLES, Bootstrap, Draws
from pcmil.evaluation.intervals import difference, interval

SEPARATIONS = {"moderate": (2.0, 1.5), "strong": (3.3, 2.6)}  # d of the model and its baseline
TRUTHS = {
    "balanced_accuracy": lambda d: ndtr(d / 2),
    "auc": lambda d: ndtr(d / np.sqrt(2)),
    "specificity_at_98": lambda d: ndtr(d - ndtri(0.98)),
}


def simulate(rng, patients, separations):
    """For regions and then slides: each bag's patient, its label, and each model's logit."""
    owners = np.repeat(np.arange(patients), 2 + rng.poisson(4, patients))
    is_region = np.arange(len(owners) + patients) < len(owners)
    owners = np.concatenate([owners, np.arange(patients)])
    cancer = (owners % 2 == 1) & ((rng.random(len(owners)) < 0.6) | ~is_region)

    def noise():
        return (rng.normal(size=patients)[owners] + rng.normal(size=len(owners))) / np.sqrt(2)

    shared = noise()
    logits = np.array(
        [d * (cancer - 0.5) + 0.7**0.5 * shared + 0.3**0.5 * noise() for d in separations]
    )
    return [(owners[at].astype(str), cancer[at], logits[:, at]) for at in (is_region, ~is_region)]


def coverage(patients, separations, repeats, seed, resamples=RESAMPLES):
    """Percent, by (what, metric). An interval that is withheld counts as a miss."""
    rng, hits = np.random.default_rng([seed, patients]), defaultdict(int)
    for _ in range(repeats):
        contexts = simulate(rng, patients, separations)
        bootstrap = Bootstrap(int(rng.integers(2**62)), resamples)
        regions, slides = (
            [bootstrap.draw(partial(binary_metrics, labels, each), who, labels) for each in logits]
            for who, labels, logits in contexts
        )
        _, cancer, logits = contexts[0]
        picks = rng.integers(len(cancer), size=(resamples, len(cancer)))
        counts = np.array([np.bincount(row, minlength=len(cancer)) for row in picks], float)
        by_region = binary_metrics(cancer, logits[0], counts)
        for metric, truth in TRUTHS.items():
            true, baseline = map(truth, separations)
            own, other = (model[metric] for model in regions)
            means = [
                Draws.across_contexts([a[metric], b[metric]])
                for a, b in zip(regions, slides, strict=True)
            ]
            for what, target, (low, high) in [
                ("score", true, interval(own, metric)[1:3]),
                ("difference", true - baseline, difference(own, other, metric)[1:3]),
                ("mean's difference", true - baseline, difference(*means, metric)[1:3]),
                ("control: percentiles", true, np.quantile(own.values[1:], [0.025, 0.975])),
                ("control: by region", true, np.nanquantile(by_region[metric], [0.025, 0.975])),
            ]:
                hits[what, metric] += low <= target <= high
    return {key: 100 * count / repeats for key, count in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--patients", type=int, nargs="+", default=[16, 40, 100, 400])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(f"Monte Carlo error at 95%: {np.sqrt(95 * 5 / options.repeats):.2f} points")
    for name, separations in SEPARATIONS.items():
        truths = {m: [round(float(f(d)), 3) for d in separations] for m, f in TRUTHS.items()}
        cells = {
            n: coverage(n, separations, options.repeats, options.seed) for n in options.patients
        }
        table = pd.DataFrame(cells).sort_index(level=0, sort_remaining=False)
        print(f"\n{name}: {truths}\n{table.round(1).to_string()}", flush=True)


if __name__ == "__main__":
    main()
