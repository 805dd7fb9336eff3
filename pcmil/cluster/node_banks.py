"""The memory maps that a sweep's trials share, built once on each node's own disk."""

import pickle
import uuid
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from pcmil.cluster.capacity import nodes
from pcmil.cluster.visibility import ANSWER_SECONDS, on_cluster, on_each_node, require_shared
from pcmil.errors import PcmilError, StoreError
from pcmil.storage import free_cache, remove_tree, write_bytes
from pcmil.workflows.experiment import Experiment, Stores
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.trial import Banks, build_banks


class NodeBanks:
    """It holds no features, so it can be sent to any node, even one that joins later."""

    def __init__(self, folder: RunFolder, stores: Stores) -> None:
        self._run, self._stores = folder, stores
        self._name, self._is_spread = uuid.uuid4().hex, on_cluster()

    def prepare(self, experiment: Experiment, session: ExitStack) -> None:
        """Build them before any trial starts, so that a small disk is reported once."""
        if not self._is_spread:
            self.open(experiment)
            return
        used = sorted(next(iter(experiment.folds.values())).splits)
        shards = [store.shard_path(name) for store in self._stores.values() for name in used]
        require_shared(session, written=[self._run.path], read=shards)
        on_each_node(lambda: remove_tree(self._run.node_scratch))  # a killed command's
        session.callback(self._remove)
        having = "GPU" if any(node.gpus for node in nodes()) else "CPU"
        on_each_node(partial(self._build, experiment), having)

    def open(self, experiment: Experiment) -> Banks:
        return pickle.loads(self._build(experiment).read_bytes())

    def _build(self, experiment: Experiment) -> Path:
        folder = self._folder()
        folder.mkdir(parents=True, exist_ok=True)
        index = folder / "banks.pickle"
        with FileLock(folder / ".lock"):
            if not index.exists():
                try:
                    banks = build_banks(experiment, self._stores, folder)
                except StoreError:  # cached slides may be taking the space
                    free_cache()
                    banks = build_banks(experiment, self._stores, folder)
                write_bytes(index, pickle.dumps(banks))
        return index

    def _folder(self) -> Path:
        return (self._run.node_scratch if self._is_spread else self._run.scratch) / self._name

    def _remove(self) -> None:
        def remove() -> None:
            remove_tree(self._folder())
            with suppress(OSError):
                self._folder().parent.rmdir()

        with suppress(PcmilError):  # the results are saved, and the next run tidies up
            on_each_node(remove, timeout=ANSWER_SECONDS)
