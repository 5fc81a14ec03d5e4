"""Reads a roles file, which lists the members of a team in YAML."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from agentmem_stores.errors import InputError
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import display_name, load_yaml, read_text

MAX_ROLES = 32
_MAX_BYTES = 2**20
_LAYOUTS = ("sequential", "hierarchical")


@dataclass(frozen=True)
class Role:
    name: str
    instruction: str


@dataclass(frozen=True)
class Roles:
    """The members of a team, of which the last gives the answer.

    Each member sees all the members before it. In a `hierarchical` team, only the last member sees the others.
    """

    members: tuple[Role, ...]
    hierarchical: bool = False


class _RolesError(ValueError):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"{node.start_mark.line + 1}: {problem}")


def read_roles(path: Path, encoding: str = "utf-8") -> Roles:
    """`roles` is a list of `name` and `instruction`, or `name: instruction` lines. A list may be the whole file."""
    text, where = read_text(path, encoding, _MAX_BYTES), display_name(path)
    # load_yaml enforces the limits on size and nesting, and yaml.compose keeps the line of each value.
    if not load_yaml(text, where)[0] or not (root := yaml.compose(text, yaml.BaseLoader)):
        raise InputError(f"{where}:1: there are no roles; list each with a name and an instruction")
    try:
        return _roles(root)
    except _RolesError as error:
        raise InputError(f"{where}:{error}") from error


def _roles(root: yaml.Node) -> Roles:
    fields = {"roles": root} if isinstance(root, yaml.SequenceNode) else _fields(root, ("roles",), ("layout",))
    layout = _text(fields["layout"], "layout").lower() if "layout" in fields else _LAYOUTS[0]
    if layout not in _LAYOUTS:
        raise _RolesError(fields["layout"], f"layout must be {' or '.join(_LAYOUTS)}, not {layout[:80]!r}")
    roles_node = fields["roles"]
    if isinstance(roles_node, yaml.ScalarNode) or not 2 <= len(roles_node.value) <= MAX_ROLES:
        raise _RolesError(roles_node, f"a team needs a list of 2 to {MAX_ROLES} roles")
    members: dict[str, Role] = {}
    for item in roles_node.value:
        if isinstance(roles_node, yaml.SequenceNode):
            role_fields = _fields(item, ("name", "instruction"))
            item = role_fields["name"], role_fields["instruction"]
        role = Role(_text(item[0], "a role's name"), _text(item[1], "a role's instruction"))
        if members.setdefault(role.name.casefold(), role) is not role:
            raise _RolesError(item[0], f"two roles are named {role.name[:80]!r}")
    return Roles(tuple(members.values()), layout == "hierarchical")


def _fields(node: yaml.Node, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _RolesError(node, f"expected {' and '.join(f'`{name}:`' for name in needed)}")
    fields: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if (name := field_name(key.value)) not in needed + optional or name in fields:
            raise _RolesError(
                key, f"did not expect {key.value[:80]!r}; give {' and '.join(needed + optional)}, once each"
            )
        fields[name] = value
    for name in needed:
        if name not in fields:
            raise _RolesError(node, f"`{name}:` is missing")
    return fields


def _text(node: yaml.Node, what: str) -> str:
    text = node.value.strip() if isinstance(node, yaml.ScalarNode) else ""
    if not text or any("\ud800" <= character <= "\udfff" for character in text):
        raise _RolesError(node, f"{what} must be text")
    return text
