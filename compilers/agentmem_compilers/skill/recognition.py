"""Recognising the parts of a request that a skill was compiled from, which can be left out of the prompt."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request
from agentmem_stores.skill_file import prompt_mark
from agentmem_stores.skill_library import SkillLibrary
from agentmem_stores.tools.definitions import Tool, Toolset


class Recogniser:
    def __init__(self, library: SkillLibrary) -> None:
        self._library = library
        self._names_by_mark: defaultdict[str, list[str]] = defaultdict(list)
        for name, skill in library.skills.items():
            source = None if skill.prompt_mark else library.source(name)
            if mark := skill.prompt_mark or (source and prompt_mark(source.body)):
                self._names_by_mark[mark].append(name)
        self._lengths = sorted({int(mark.partition(":")[0]) for mark in self._names_by_mark}, reverse=True)
        self.longest = max(self._lengths, default=0)

    def by_prompt(self, system: str) -> tuple[list[str], str]:
        """Return the skills whose body is this system prompt or its first lines, and the rest of the prompt."""
        system = system.replace("\r\n", "\n").strip()
        for length in self._lengths:
            head, rest = system[:length], system[length:]
            if not rest.partition("\n")[0].strip() and (names := self._names_by_mark.get(prompt_mark(head))):
                return names, rest.strip()
        return [], system

    def skill_for(self, request: Request) -> str | None:
        """Find the skill compiled from the request's system prompt or, if it has none, from exactly its tools."""
        names, offered = self.by_prompt(request.system)[0], request.toolset.tools if request.toolset else ()
        if not names and offered and request.system == DEFAULT_SYSTEM:
            counts = (
                (name, len(self.tools_of(name)), len(self.shared_tools(name, offered))) for name in self._library.texts
            )
            names = [name for name, compiled, shared in counts if compiled == shared == len(offered)]
        return max(names, key=lambda name: len(self.shared_tools(name, offered)), default=None)

    def tools_of(self, name: str) -> tuple[Tool, ...]:
        return self._library.texts[name].tools if name in self._library.texts else ()

    def shared_tools(self, name: str, offered: Sequence[Tool]) -> list[str]:
        """Name the offered tools whose name, description and schema all equal those of a tool of the skill."""
        compiled = {tool.fingerprint for tool in self.tools_of(name)}
        return [tool.name for tool in offered if tool.fingerprint in compiled]

    def system_without(self, names: Sequence[str], system: str) -> str | None:
        """Remove the body of one of these skills from the start of the system prompt. Return None if none matches."""
        matching, rest = self.by_prompt(system)
        return rest or DEFAULT_SYSTEM if set(matching) & set(names) else None

    def toolset_for(self, names: Sequence[str], request: Request, *, may_supply: bool, as_text: bool) -> Toolset | None:
        """Mark the request's compiled tools. With `may_supply`, a request without tools gets those of the skills."""
        if not (tools := {tool.name: tool for name in reversed(names) for tool in self.tools_of(name)}):
            return None
        toolset = request.toolset or Toolset(tuple(tools.values()) if may_supply else ())
        trained = [] if as_text else [name for name in names if not self._library.skills[name].is_empty]
        compiled = {tool for name in trained for tool in self.shared_tools(name, toolset.tools)}
        return replace(toolset, compiled=tuple(tool.name for tool in toolset.tools if tool.name in compiled))
