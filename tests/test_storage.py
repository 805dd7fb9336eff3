import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmil.errors import PcmilError, StoreError
from pcmil.storage import (
    exclusive,
    file_name,
    local_path,
    owned_folder,
    read_versioned,
    remembered,
    writing,
)


@given(st.text(min_size=1))
def test_a_file_name_stays_in_its_folder_and_gives_its_text_back(text):
    name = file_name(text)
    assert not set(name) & set("/\\\0")
    assert not name.startswith(".")
    assert unquote(name) == text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(RuntimeError), writing(tmp_path / "a") as file:
        file.write(b"new")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_second_writer_is_refused(tmp_path):
    with exclusive(tmp_path), pytest.raises(StoreError, match="Another pcmil"), exclusive(tmp_path):
        pass


def test_a_temporary_folder_is_cleared_only_once_its_owner_is_dead(tmp_path):
    code = "from pcmil.storage import *\nwith owned_folder('.') as f: print(f, flush=True); input()"
    (users := tmp_path / "pcmil-demo").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as owner:
        theirs = Path(owner.stdout.readline().strip())
        with owned_folder(".") as first, owned_folder("."):
            assert theirs.is_dir() and first.is_dir()
        owner.kill()
    with owned_folder("."):
        assert not theirs.exists()
    assert list(tmp_path.iterdir()) == [users]


def test_an_answer_is_remembered_until_the_file_changes(tmp_path):
    file, answers = tmp_path / "a", iter("12")
    file.write_text("x")

    def ask():
        return remembered(tmp_path / "notes", [file], lambda: next(answers))

    assert (ask(), ask()) == ("1", "1")
    os.utime(file, (0, 0))
    assert ask() == "2"


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(PcmilError, match="Upgrade"):
        read_versioned(tmp_path / "run.json", 1)


def test_a_uri_is_not_taken_for_a_folder():
    with pytest.raises(PcmilError, match="is a URI"):
        local_path("s3://bucket/store")
