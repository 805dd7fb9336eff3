"""Which stage held an extraction back, from the time that each took."""

from dataclasses import dataclass

from pcmil.workflows.extraction import CHUNKS_AT_ONCE

MOST_START_UP_SECONDS = 60  # of Ray and the encoder


@dataclass
class StageSeconds:
    """Summed over all workers."""

    reading: float = 0  # fetching and hashing slides, finding their tissue, and decoding tiles
    embedding: float = 0
    saving: float = 0  # on the driver, which does it for one slide at a time

    def limit(self, cores: int, gpus: int, elapsed: float) -> str:
        """The stages run side by side, so the limit is the one whose workers were busy longest."""
        reading = self.reading / max(cores, 1)
        embedding = self.embedding / max(gpus * CHUNKS_AT_ONCE["cuda"] or cores, 1)
        working = max(reading, embedding) if gpus else reading + embedding
        if self.saving > working:
            name, remedy = "Saving", "Put the store on faster storage, or nearer the driver."
        elif reading > embedding:
            name, remedy = "Reading", "Add CPU cores, or put the slides on faster storage."
        elif gpus:
            name, remedy = "Embedding", "Add GPUs, or choose a smaller encoder."
        else:
            name, remedy = "Embedding", "Use a GPU, more cores or a smaller encoder."
        if max(working, self.saving) < elapsed / 2 < MOST_START_UP_SECONDS:
            remedy = "Most of the time was start-up, which more slides would not lengthen."
        return (
            f"{name} was the limit: reading took {reading:,.1f} s a core, embedding "
            f"{embedding:,.1f} s a {'GPU' if gpus else 'core'} and saving {self.saving:,.1f} s. "
            f"{remedy}"
        )
