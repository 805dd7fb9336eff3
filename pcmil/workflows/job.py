"""A trial as it is handed to a worker. Planning one needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pcmil.evaluation.objective import Objective, Standing
from pcmil.workflows.run_folder import Trial

if TYPE_CHECKING:
    from pcmil.mil.training import Epoch


@dataclass(frozen=True)
class Job:
    trial: Trial
    objective: Objective | None = None
    bars: Mapping[int, Standing] = field(default_factory=dict)  # to reach, by epoch
    pretrained: Path | None = None  # where a worker has the weights that the driver found

    def gives_up(self, epoch: "Epoch") -> bool:
        if self.objective is None or epoch.number not in self.bars:
            return False
        scores = epoch.best.validation.scores(patients=False)
        return self.objective.standing([scores]) < self.bars[epoch.number]
