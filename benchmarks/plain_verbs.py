"""The baselines of verbs.py. Each prints what it is, and imports only what it needs."""

import csv
import sys
from pathlib import Path


def slides():
    cohort = Path(sys.argv[2])
    rows = csv.DictReader(cohort.read_text().splitlines())
    return [row | {"path": cohort.with_name(row["path"])} for row in rows]


def tissue_tiles(slide):
    import cv2
    import numpy as np

    small = slide.get_thumbnail([side // 16 for side in slide.dimensions])
    saturation = cv2.cvtColor(np.array(small), cv2.COLOR_RGB2HSV)[..., 1]
    _, mask = cv2.threshold(saturation, 20, 255, cv2.THRESH_BINARY)
    shares = cv2.resize(mask, None, fx=1 / 16, fy=1 / 16, interpolation=cv2.INTER_AREA)
    return 256 * np.argwhere(shares > 64)[:, ::-1]


def check():
    import openslide

    for row in slides():
        tissue_tiles(openslide.OpenSlide(row["path"]))
    return "Count tissue tiles"


def extract():
    import h5py
    import openslide
    import timm
    import torch
    from torchvision import transforms

    network = timm.create_model("resnet18", num_classes=0).eval()
    prepare = transforms.Compose([transforms.Resize(32), transforms.ToTensor()])
    Path("plain").mkdir()
    for row in slides():
        corners = tissue_tiles(slide := openslide.OpenSlide(row["path"]))
        tiles = [prepare(slide.read_region(at, 0, (256, 256)).convert("RGB")) for at in corners]
        with torch.inference_mode(), h5py.File(f"plain/{row['slide_id']}.h5", "w") as file:
            file["features"] = torch.cat([network(b) for b in torch.stack(tiles).split(64)])
            file["coords"] = corners
    return "Plain script"


def export():
    import h5py
    import numpy as np
    import pandas as pd

    for path in Path("store").glob("*.parquet"):
        table = pd.read_parquet(path)
        with h5py.File(f"plain/{path.stem}.exported", "w") as file:
            file["features"], file["coords"] = np.stack(table["feature"]), table[["x", "y"]]
    return "Plain script"


def import_():
    import h5py
    import pandas as pd

    for path in Path("plain").glob("*.h5"):
        with h5py.File(path) as file:
            table = pd.DataFrame(file["coords"][:], columns=["x", "y"])
            table.assign(feature=list(file["features"][:])).to_parquet(path.with_suffix(".parquet"))
    return "Plain script"


def bags(split):
    import h5py
    import torch

    for row in (row for row in slides() if row["split"] == split):
        with h5py.File(f"plain/{row['slide_id']}.h5") as file:
            yield row, torch.tensor(file["features"][:]), file["coords"][:]


def train():
    import torch
    from usual_abmil import UsualABMIL

    model = UsualABMIL(512)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(3):
        for row, features, _ in bags("train"):
            label = torch.tensor([float(row["label"])])
            optimizer.zero_grad()
            torch.nn.BCEWithLogitsLoss()(model.train()(features), label).backward()
            optimizer.step()
        with torch.no_grad():
            for _, features, _ in bags("val"):
                model.eval()(features)
    return "Train on slides; no report or MLflow"


def predict():
    import matplotlib.pyplot as plt
    import openslide
    import torch
    from usual_abmil import UsualABMIL

    model = UsualABMIL(512).eval()
    for row, features, corners in bags("test"):
        with torch.no_grad():
            scores = model.head(model.embed(features))[:, 0]
        slide = openslide.OpenSlide(row["path"])
        width, height = slide.dimensions
        plt.imshow(slide.get_thumbnail((2000, 2000)), extent=(0, width, height, 0))
        plt.scatter(*corners.T, c=scores, marker="s", alpha=0.5)
        plt.savefig(f"plain/{row['slide_id']}.png", dpi=200)
        plt.close()
    return "One heat map a slide"


def ray():
    from pcmil.cluster.session import ray_session

    with ray_session():
        import ray

        ray.get(ray.remote(lambda: __import__("torch").__version__).remote())
    return "Start Ray and a worker"


def mlflow():
    from pcmil.cluster.mlflow_setup import configure_mlflow

    configure_mlflow()
    import mlflow

    mlflow.MlflowClient("sqlite:///mlflow.db")
    return "Open MLflow"


def python():
    return "Start Python"


if __name__ == "__main__":
    every = (check, extract, export, import_, train, predict, ray, mlflow, python)
    print({each.__name__.rstrip("_"): each for each in every}[sys.argv[1]]())
