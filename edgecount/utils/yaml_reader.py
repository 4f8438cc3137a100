"""A reader for hand-written YAML settings, with limits on size and nesting."""

import re
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import yaml

from edgecount.utils.errors import InputError

MAX_YAML_BYTES = 1_000_000
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 20
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d{1,3},\d{1,2})")  # where the comma cannot be a thousands separator
_INVALID_WHITESPACE = re.compile(rb"\xc2\xa0|(?m:^\t+)")  # no-break spaces and indenting tabs, which look like spaces


class _SettingsLoader(yaml.SafeLoader):
    """Rejects duplicate keys, which PyYAML accepts silently, and aliases that expand to billions of values.

    Scalars remain strings until their option's type parses them, since YAML reads a heading of 045 as octal 37.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            ("tag:yaml.org,2002:null", re.compile("(~|null|Null|NULL|)$")),
            ("tag:yaml.org,2002:merge", re.compile("<<$")),
        ]
    }

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        text = super().construct_scalar(node)
        return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]
        value_count = 0
        for _ in range(MAX_YAML_DEPTH):
            if (value_count := value_count + len(nodes)) > MAX_YAML_VALUES:
                raise ValueError(f"the document has over {MAX_YAML_VALUES:,} values")
            nodes = list(islice((child for parent in nodes for child in _list_children(parent)), MAX_YAML_VALUES))
        if nodes:
            raise RecursionError
        return super().construct_document(node)


def _list_children(node: yaml.Node) -> list[yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return list(node.value) if isinstance(node, yaml.SequenceNode) else []
    previous_keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in previous_keys:
            problem = f"{key.value} is set twice" if isinstance(key, yaml.ScalarNode) else "a key must be a name"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        previous_keys.add(key.value)
    return [value for _, value in node.value]


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping. Scalars other than null are returned as strings, and an empty file gives an empty dict.

    Raises:
        InputError: The file is missing, is not a valid mapping, has a duplicate key, or exceeds a `MAX_YAML_` limit.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path}: larger than {MAX_YAML_BYTES:,} bytes, the limit for a settings file")
    try:
        content = _INVALID_WHITESPACE.sub(lambda match: b" " * len(match[0].decode()), path.read_bytes())
        values = yaml.load(content, _SettingsLoader)
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{location}: {error.problem}") from None
    except RecursionError:
        raise InputError(f"{path}: nested more than {MAX_YAML_DEPTH} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not readable as YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected lines of `key: value`")
    return {str(key): value for key, value in (values or {}).items()}
