"""The start of a submitted job, on the head: unpack its arguments, and become the command."""

import filecmp
import json
import os
import sys
from pathlib import Path

from pcmil.errors import PcmilError
from pcmil.reports.console import complain, say, warn

MANIFEST = "job.json"


def place_of(original: str | Path) -> Path:
    """Where a shipped file lies. The tree mirrors the sender's, so relative paths still hold."""
    return Path("files", *Path(original).parts[1:])


def arguments(folder: Path) -> list[str]:
    """The command's words, with each shipped file's path as this machine has it."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    paths = {}
    for word, shipped in manifest["shipped"].items():
        original = shipped["files"][0]
        if shipped["slides_beside"] or shipped["too_large"]:
            if all(_is_same(folder / place_of(file), Path(file)) for file in shipped["files"]):
                say(f"The cluster sees {original}, and reads it there.")
                paths[word] = original
                continue
            if shipped["too_large"]:
                raise PcmilError(
                    f"The annotations of {original} are too large to ship, and the cluster does "
                    "not see that cohort. Put them in the cluster's storage, and name them by "
                    "absolute paths or s3:// addresses."
                )
            warn(
                f"{original} names slides by relative paths, but the cluster does not see that "
                "cohort, and slides are never shipped. Any that the store lacks will be missing: "
                "name them by their absolute paths on the cluster, or by s3:// addresses."
            )
        paths[word] = str(folder / place_of(original))
    return [paths.get(word, word) for word in manifest["words"]]


def _is_same(copy: Path, original: Path) -> bool:
    try:
        return filecmp.cmp(copy, original, shallow=False)
    except OSError:
        return False


def main() -> None:
    try:
        words = arguments(Path.cwd())
    except PcmilError as error:
        complain(str(error))
        sys.exit(1)
    # Ray deletes a job's own folder, and with it an mlflow.db or anything else written there.
    (lasting := Path.home() / ".pcmil" / "work").mkdir(parents=True, exist_ok=True)
    os.chdir(lasting)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "pcmil", *words])


if __name__ == "__main__":
    main()
