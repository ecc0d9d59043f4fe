"""Reads the config file, however an editor saved it."""

import codecs
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from aliquot.config import schema
from aliquot.config.node import NodeConfig
from aliquot.model.errors import AliquotError

MAX_BYTES = 256 << 10
_MAX_NODES = 100_000


class _Loader(yaml.BaseLoader):
    """Keeps scalars as text, so quoting changes nothing and a PCI address is not read as a base-60 number."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and re.fullmatch(r"|~|null|Null|NULL", node.value) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise AliquotError(
                        f"line {key.start_mark.line + 1}: {key.value} is given twice; keep one"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read(path: Path | None) -> bytes:
    if path is None:
        return b""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise AliquotError(f"cannot read the config file {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise AliquotError(f"the config file {path} is larger than the limit of {MAX_BYTES >> 10} KiB")
    return data


def document(data: bytes) -> object:
    """The file's one YAML document, with every scalar as text. None if it is empty."""
    try:
        documents = [each for each in yaml.load_all(_text(data), _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise AliquotError(f"line {line}: not valid YAML: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise AliquotError("the file is not YAML text; save it as UTF-8") from error
    except RecursionError as error:
        raise AliquotError("the file is nested too deeply; check its brackets and aliases") from error
    if len(documents) > 1:
        raise AliquotError("the file holds several YAML documents; keep one")
    _check_expansion(documents)
    return documents[0] if documents else None


def parse(data: bytes, node_labels: Mapping[str, str]) -> NodeConfig:
    return schema.parse(document(data), node_labels)


def load(path: Path | None, node_labels: Mapping[str, str]) -> NodeConfig:
    data = read(path)
    try:
        return parse(data, node_labels)
    except AliquotError as error:
        raise AliquotError(f"{path}: {error}") from error


def _text(data: bytes) -> str:
    """Forgives what can change no setting: the encoding of comments, and the kind of a blank."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    # PyYAML takes no tab at all, though YAML forbids only those that indent.
    return "\n".join(map(_untabbed, re.split(r"\r\n?|\n", text)))


def _untabbed(line: str) -> str:
    content = line.lstrip(" \t")
    indent = line.removesuffix(content) if content and not content.startswith("#") else ""
    return indent + content.replace("\t", " ")


def _check_expansion(value: object) -> None:
    """Aliases can make a small file stand for a huge one."""
    pending = [value]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    raise AliquotError(f"the file expands to more than {_MAX_NODES:,} values; use fewer aliases")
