"""Weights that the driver has found, for workers that may not see its disk."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ray

from pcmil.cluster.visibility import on_cluster
from pcmil.features.weights import bundle_of
from pcmil.storage import kept_folder, stamp

PIECE_BYTES = 256 << 20


@dataclass(frozen=True)
class Parcel:
    path: Path
    stamp: str
    sha256: str
    pieces: dict[str, list[ray.ObjectRef]]  # by file name; none are needed on one machine

    @classmethod
    def of(cls, weights: Path) -> "Parcel":
        files, digest = bundle_of(weights), hashlib.sha256()
        pieces: dict[str, list[ray.ObjectRef]] = {}
        for path in files if on_cluster() else ():
            digest.update(f"{path.name}/{path.stat().st_size}/".encode())
            pieces[path.name] = []
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    digest.update(piece)
                    pieces[path.name].append(ray.put(piece))
        return cls(weights, stamp(files), digest.hexdigest(), pieces)

    def unpack(self) -> Path:
        """The driver's own file if this node sees it, or else a copy on this node's disk."""
        with suppress(OSError):
            if not self.pieces or stamp(list(map(self.path.with_name, self.pieces))) == self.stamp:
                return self.path
        return kept_folder(self.sha256[:16], self._write) / self.path.name

    def _write(self, folder: Path) -> None:
        for name, pieces in self.pieces.items():
            with (folder / name).open("wb") as file:
                file.writelines(map(ray.get, pieces))
