"""Parsing a shell command line into its main command and the commands that prepare for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from agentmem_stores.privacy.redaction import PLACEHOLDER

_TRIVIAL = {"echo", "printf", "true", "set", "sleep", "exit", "clear", ":"}
_ENVIRONMENT_COMMANDS = {"cd", "pushd", "source", ".", "export", "unset"}
_WRAPPERS = {"time", "timeout", "env", "nohup", "exec", "command"}
_WITH_SUBCOMMANDS = {
    *("git", "gh", "npm", "pnpm", "yarn", "bun", "pip", "pip3", "uv", "poetry", "conda", "apt", "apt-get", "brew"),
    *("docker", "kubectl", "cargo", "go", "make", "mvn", "gradle", "dotnet", "bundle"),
}
_RUNNER = re.compile(r"python[\d.]* -m|(?:uv|poetry|pipenv|pdm|npm|pnpm|yarn|bun) run|(?:bundle|pnpm) exec|npx|uvx")
_READERS = {
    *("ls", "cat", "head", "tail", "grep", "rg", "find", "tree", "wc", "which", "pwd", "nl", "sed", "file", "stat"),
    *("git status", "git diff", "git log", "git show", "git grep", "pip list", "pip show", "open", "goto"),
}
_EDITOR_COMMANDS = {"edit", "create", "insert"}  # SWE-agent's
_WRITERS = {"tee", "patch", "git apply", "apply_patch", *_EDITOR_COMMANDS}
_MAX_ACTION = 60
# Bash would take the brackets of a placeholder, as in /home/<user-1>/src, for redirections.
_MASKED = str.maketrans("<>", "\ue000\ue001")
_UNMASKED = str.maketrans("\ue000\ue001", "<>")


@dataclass(frozen=True)
class ShellLine:
    """A parsed command line.

    `action` is the program with its subcommand, such as `git push` or `uv run pytest`, and `tool` is the same without a
    runner such as `uv run`. `text` is the main command as it was typed. `preparation` has the commands and variables
    that come before it.
    """

    action: str
    tool: str
    flags: tuple[str, ...]
    operands: tuple[str, ...]
    text: str
    preparation: tuple[str, ...]
    writes_file: bool

    @property
    def program(self) -> str:
        return self.action.partition(" ")[0]

    @property
    def only_reads(self) -> bool:
        return self.tool in _READERS and not self.writes_file


@dataclass(frozen=True)
class _Command:
    words: list[str]
    variables: list[str]
    writes_file: bool


@lru_cache(maxsize=4096)
def shell_line(line: str) -> ShellLine | None:
    """Parse a line, or return None if it runs nothing.

    The main command is the last one that does more than read. If all only read, it is the last of them.
    """
    if line.lstrip().partition(" ")[0] in _EDITOR_COMMANDS:  # the lines that follow are a file's text, and no commands
        line = line.lstrip().partition("\n")[0]
    line = re.sub(PLACEHOLDER, lambda match: match[0].translate(_MASKED), line)
    commands = list(_commands(Parser(_bash()).parse(line.encode(errors="replace")).root_node))
    writes_file = any(command.writes_file for command in commands)
    commands = [command for command in commands if command.words[0] not in _TRIVIAL] or commands
    working = [command for command in commands if command.words[0] not in _ENVIRONMENT_COMMANDS]
    if not commands:
        return None
    main = ([command for command in working if _names(command.words)[1] not in _READERS] or working or commands)[-1]
    action, tool, rest = _names(main.words)
    earlier = [" ".join(command.words) for command in commands[: commands.index(main)]]
    flags = tuple(word for word in rest if re.fullmatch(r"--?[a-zA-Z][\w-]*", word))
    writes_file = writes_file or tool in _WRITERS or (tool == "sed" and any(word.startswith("-i") for word in rest))
    operands, preparation = tuple(word for word in rest if word not in flags), (*earlier, *main.variables)
    return ShellLine(action, tool, flags, operands, " ".join(main.words), preparation, writes_file)


def _names(words: list[str]) -> tuple[str, str, list[str]]:
    """Split a command's words into its action, its tool and the remaining words."""
    words = [words[0].rpartition("/")[2], *words[1:]]
    start = next((count for count in (2, 1) if len(words) > count and _RUNNER.fullmatch(" ".join(words[:count]))), 0)
    end = start + 1
    end += words[start] in _WITH_SUBCOMMANDS and "".join(words[end : end + 1]).isalpha()
    return " ".join(words[:end])[:_MAX_ACTION], " ".join(words[start:end])[:_MAX_ACTION], words[end:]


def _commands(root: Node) -> Iterator[_Command]:
    """Yield the commands in order, except those that a pipe feeds, such as `| tail`, and those inside `$(...)`."""
    waiting = [(root, False)]
    while waiting:
        node, is_redirected = waiting.pop()
        children = node.named_children
        if node.type in ("command", "declaration_command", "unset_command"):
            variables = [child for child in children if child.type == "variable_assignment" and node.type == "command"]
            parts = (child for child in node.children if child not in variables and "redirect" not in child.type)
            if words := _unwrapped([*map(_word, parts)]):
                yield _Command(words, [*map(_word, variables)], is_redirected and words[0] in ("cat", "echo", "printf"))
            continue
        if node.type == "pipeline":
            is_redirected, children = any(_text(child).startswith("tee ") for child in children), children[:1]
        elif node.type == "redirected_statement":
            is_redirected, children = bool(re.search(r"(?<![&\d])>>?\s*(?!/dev/|&)\S", _text(node))), children[:1]
        waiting += [(child, is_redirected) for child in reversed(children) if child.type != "command_substitution"]


def _unwrapped(words: list[str]) -> list[str]:
    """Drop the leading wrappers, so that `timeout 60 pytest` becomes `pytest`."""
    while len(words) > 1 and (words[0] in _WRAPPERS or re.fullmatch(r"\d+[smh]?", words[0])):
        words = words[1:]
    return words if words and words[0] else []


def _word(node: Node) -> str:
    return _text(node).translate(_UNMASKED)


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())
