"""Frozen settings that reject unknown keys, and the YAML files that they come from."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

import pydantic
import yaml

from pcmil.errors import SettingsError, listing

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 20


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        """Validate `values`. `where` tells the user which file or call they came from."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = [cls._explain(problem) for problem in error.errors()[:8]]
            raise SettingsError(f"{where}: {' '.join(problems)}") from None

    @classmethod
    def _keys_at(cls, place: Sequence[str | int]) -> list[str]:
        """The keys of these settings, or of a list or an optional block of others within them."""
        owner = cls
        for key in (key for key in place if isinstance(key, str)):
            owner = get_args(owner.model_fields[key].annotation)[0]
        return list(owner.model_fields)

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            return f"`{key}` is missing."
        if problem["type"] == "extra_forbidden":
            known = cls._keys_at(problem["loc"][:-1])
            close = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Known: {listing(known, 40)}."
            return f"`{key}` is not a setting. {hint}"
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        return f"`{key}` is {listing([repr(problem['input'])])}: {reason}." if key else f"{reason}."


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, so `007`, `no` and `1e-4` mean what their setting says."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("anchors and aliases are not supported; write the value out")
        if self.depth >= MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_YAML_DEPTH} deep")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"the block at line {node.start_mark.line + 1} repeats a key")
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise SettingsError(f"{path} is over {MAX_YAML_BYTES >> 20} MB. Is it the right file?")
    try:
        document = yaml.load(path.read_bytes(), _TextLoader)
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not usable YAML: {error}") from None
    if not isinstance(document, dict):
        raise SettingsError(f"{path} should hold `key: value` lines.")
    return document


def shipped_files(kind: str) -> dict[str, Path]:
    """The `sweeps` or `recipes` that come with pcmil, by name."""
    package = Path(__file__).parent
    # A wheel holds them inside the package, and a checkout beside it.
    folder = package / kind if (package / kind).is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
