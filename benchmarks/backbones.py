"""Each backbone's time and peak memory: a training step, and one prediction of a huge slide.

python benchmarks/backbones.py [--device cuda] [--backbones NAME ...] [--tiles N ...]
                               [--peer-python PATH]

A step is forward, backward and AdamW, in float32 at width 1536. Bags of 100,000 tiles or more are
predicted once, not trained on. To compare with torchmil, install it apart from pcmil:

pip install --no-deps --target PATH torchmil tensordict einops pyvers orjson
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import machine

WIDTH, PREDICTED_FROM = 1536, 100_000
PEERS = ("abmil", "abmil-plain", "clam", "dsmil", "transmil", "transformer", "mean", "max")


def our_model(name, dropout):
    from pcmil.matrices import speed_up_linear_layers
    from pcmil.mil.backbones.registry import backbone_class

    model = backbone_class(name)(WIDTH, 1, dropout)
    speed_up_linear_layers(model)  # as training does
    return model, lambda x, y, criterion: model.training_loss(x, lambda z: criterion(z, y), 1)


def peer_model(name, dropout):
    """The same layer sizes, and the same dropout where torchmil has a setting for it."""
    from torch import nn
    from torchmil import models
    from torchmil.nn import MaxPool, MeanPool

    embed = nn.Sequential(nn.Linear(WIDTH, 512), nn.ReLU())
    if name in ("mean", "max"):
        model = nn.Sequential(embed, MeanPool() if name == "mean" else MaxPool(), nn.Linear(512, 1))
        return model, lambda x, y, criterion: criterion(model(x[None])[0], y)
    kind, sizes = {
        "abmil": (models.ABMIL, {"att_dim": 384, "gated": True}),
        "abmil-plain": (models.ABMIL, {"att_dim": 384}),
        "clam": (models.CLAM_SB, {"att_dim": 384, "gated": True, "k_sample": 8}),
        "dsmil": (models.DSMIL, {"att_dim": 384}),
        "transmil": (models.TransMIL, {"n_landmarks": 256, "dropout": min(dropout, 0.1)}),
        # The nearest it has: attention pooling takes the place of the class token.
        "transformer": (models.TransformerABMIL, {"transf_n_layers": 2, "transf_dropout": dropout}),
    }[name]
    model = kind(in_shape=(WIDTH,), feat_ext=embed, **sizes)
    return model, lambda x, y, _: sum(model.compute_loss(y, x[None])[1].values())


def measure(name, tiles, options):
    import torch

    on_gpu = options.device != "cpu"
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # as in training
    model, loss = (peer_model if options.worker == "peer" else our_model)(name, options.dropout)
    model.to(options.device)
    features = torch.randn(tiles, WIDTH, device=options.device)
    target = features.new_ones(1)
    criterion = torch.nn.functional.binary_cross_entropy_with_logits
    loss(features[:64], target, criterion).backward()  # loads kernels, and makes any lazy layer
    # At a rate of zero the work is the same, and no model overfits one bag into easier numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step():
        optimizer.zero_grad()
        loss(features, target, criterion).backward()
        optimizer.step()

    def timed(work):
        start = clock()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        return clock() - start

    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    if tiles >= PREDICTED_FROM:
        with torch.inference_mode():
            times = [timed(lambda: model.eval()(features)) for _ in range(1 + on_gpu)]
    else:
        times = [timed(step), timed(step)]
        while sum(times[1:]) < options.seconds:
            times.append(timed(step))
    return {
        "seconds": statistics.median(times[1:] or times),  # the first is a warm-up
        "peak_gb": (torch.cuda.max_memory_allocated() if on_gpu else peak_rss()) / 1e9,
        "parameters": sum(p.numel() for p in model.parameters()),
        "device": torch.cuda.get_device_name() if on_gpu else machine(),
        "torch": f"torch {torch.__version__}, threads: {torch.get_num_threads()}",
    }


def peak_rss():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def work(options):
    if options.device == "cpu" and sys.platform == "linux":
        # A model that needs more than half the memory fails, and the machine does not.
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        resource.setrlimit(resource.RLIMIT_DATA, (half, half))
    for name, tiles in json.loads(sys.stdin.read()):
        try:
            result = measure(name, tiles, options)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            result = None
        print(json.dumps(result), flush=True)


def in_a_process(worker, cases, options):
    """Each case's result, or None where it ran out of memory."""
    python, environment = sys.executable, dict(os.environ)
    if worker == "peer" and options.peer_python.is_dir():
        environment["PYTHONPATH"] = str(options.peer_python)
    elif worker == "peer":
        python = options.peer_python
    command = [python, __file__, *sys.argv[1:], "--worker", worker]
    done = subprocess.run(
        command, input=json.dumps(cases), env=environment, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(f"Measuring {cases} ({worker}) failed with status {done.returncode}.")
    return dict(zip(cases, map(json.loads, done.stdout.splitlines()), strict=True))


def cells(result):
    if result is None:
        return ["", "out of memory", ""]
    milliseconds = result["seconds"] * 1e3
    return [f"{result['parameters']:,}", f"{milliseconds:,.1f}", f"{result['peak_gb']:.2f}"]


def rows(cases, options):
    """Yield our result and its row. A CPU's peak memory is a process's, so each case has one."""
    for group in [[case] for case in cases] if options.device == "cpu" else [cases]:
        ours = in_a_process("ours", group, options)
        shared = [
            (name, tiles) for name, tiles in group if name in PEERS and tiles < PREDICTED_FROM
        ]
        theirs = in_a_process("peer", shared, options) if shared and options.peer_python else {}
        for (name, tiles), result in ours.items():
            task = "step" if tiles < PREDICTED_FROM else "predict"
            row = [name, f"{tiles:,}", task, *cells(result)]
            if (name, tiles) in theirs:
                peer = theirs[name, tiles]
                ratio = f"{result['seconds'] / peer['seconds']:.2f}" if result and peer else ""
                row += [*cells(peer), ratio]
            yield result, row


def report(options):
    from pcmil.mil.backbones.registry import BUILT_IN, FEATHER, backbones

    names = options.backbones or [name for name in BUILT_IN if name != FEATHER]
    if not set(names) <= set(backbones()):
        sys.exit(f"Choose --backbones from {', '.join(backbones())}.")
    header = ["Backbone", "Tiles", "Work", "Parameters", "ms", "Peak GB"]
    if options.peer_python:
        header += ["torchmil's parameters", "Its ms", "Its peak GB", "Our time / its"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    last = None
    for result, row in rows([(name, n) for name in names for n in options.tiles], options):
        print(f"| {' | '.join(row + [''] * (len(header) - len(row)))} |", flush=True)
        last = result or last
    if last:
        clock = "CPU" if options.cpu_time else "wall"
        print(f"\n{last['device']}; {last['torch']}; dropout {options.dropout}; {clock} time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--backbones", nargs="+")
    add("--tiles", nargs="+", type=int, default=[64, 1_000, 10_000, 100_000])
    add("--peer-python", type=Path, help="an interpreter that has torchmil, or its --target folder")
    add("--dropout", type=float, default=0.25, help="torchmil's ABMIL and CLAM have none")
    add("--seconds", type=float, default=2, help="repeat a step for this long, and take the median")
    add("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    add("--worker", choices=["ours", "peer"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer_python and not arguments.peer_python.exists():
        parser.error(f"there is nothing at {arguments.peer_python}")
    (work if arguments.worker else report)(arguments)
