"""A clinical table, with a row a patient, joined to the slides by patient id."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pcmil.cohort.source import Field, PatientTable
from pcmil.cohort.tables import read_table, word
from pcmil.errors import CohortError
from pcmil.storage import joined


class Patients:
    def __init__(
        self, described: PatientTable, root: Path, usual_names: Mapping[Field, Sequence[str]]
    ) -> None:
        self.path = joined(root, described.table)
        keys = [word(described.key)] if described.key else usual_names["patient_id"]
        table = read_table(self.path, keys, described.sheet)
        key = next(name for name in keys if name in table.columns)
        # The slides' own rows say which file and which patient they are.
        own = {key, *usual_names["patient_id"], *usual_names["slide_id"], *usual_names["path"]}
        self.columns = [name for name in table.columns if name not in own]
        self.absent: dict[str, None] = {}
        self._rows = defaultdict(list)
        for _, row in table.rows:
            self._rows[row[key].casefold()].append({name: row[name] for name in self.columns})

    def cells_of(self, patient_id: str) -> dict[str, str]:
        rows = self._rows.get(patient_id.casefold())
        if not rows:
            self.absent[patient_id] = None
            return dict.fromkeys(self.columns, "")
        if any(row != rows[0] for row in rows):
            raise CohortError(f"{self.path} has rows for {patient_id} that differ. Keep one.")
        return rows[0]
