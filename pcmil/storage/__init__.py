"""Files on a disk or on S3, behind one interface. docs/storage.md describes it for users."""

from pcmil.storage.cache import free_cache, kept, staged
from pcmil.storage.files import (
    exclusive,
    file_name,
    fingerprint,
    read_versioned,
    remembered,
    remove_unfinished,
    require_format,
    sha256_of,
    stamp,
    write_bytes,
    write_json,
    writing,
)
from pcmil.storage.locations import (
    PathLike,
    is_remote,
    joined,
    local_path,
    location,
    readable,
    remote_names,
    remove_tree,
)
from pcmil.storage.s3_path import listings
from pcmil.storage.scratch import kept_folder, node_folder, owned_folder

__all__ = [
    "PathLike",
    "exclusive",
    "file_name",
    "fingerprint",
    "free_cache",
    "is_remote",
    "joined",
    "kept",
    "kept_folder",
    "listings",
    "local_path",
    "location",
    "node_folder",
    "owned_folder",
    "read_versioned",
    "readable",
    "remembered",
    "remote_names",
    "remove_tree",
    "remove_unfinished",
    "require_format",
    "sha256_of",
    "staged",
    "stamp",
    "write_bytes",
    "write_json",
    "writing",
]
