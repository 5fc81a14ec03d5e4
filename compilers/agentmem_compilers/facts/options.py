"""The options with which facts and turns are recalled."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, Options, PathLike
from agentmem_stores.errors import InputError

_DEFAULT_FACTS = 3
_DEFAULT_LINKS = 6


@dataclass(frozen=True, kw_only=True)
class FactOptions(Options):
    facts: Annotated[PathLike | None, Flag("Fact store: its adapter, and the facts that bear on a question.")] = None
    as_of: Annotated[str | None, Flag("Answer from the facts that held then.", "DATE")] = None
    max_facts: Annotated[
        int | None, Flag("Most facts a question, besides the profile. Default: 3, and 6 linked ones.", within=(1, 1000))
    ] = None
    fact_floor: Annotated[float | None, Flag("Least cosine of a fact. Default: by encoder.", within=(-1, 1))] = None
    max_turns: Annotated[
        int | None, Flag("Most past exchanges a question. Default: as many as fit the budget.", within=(0, 1000))
    ] = None
    no_adapter: Annotated[bool, Flag("Use the base model, with every fact searchable.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.moment and not self.facts:
            raise InputError("--as-of needs --facts, the store whose past to read")

    @property
    def fact_count(self) -> int:
        return self.max_facts or _DEFAULT_FACTS

    @property
    def link_count(self) -> int:
        """The further places that linked results may take. With --max-facts, they displace the last results instead."""
        return 0 if self.max_facts else _DEFAULT_LINKS

    @property
    def moment(self) -> str | None:
        """`as_of` as an ISO time. A date alone stands for the end of that day."""
        if not self.as_of:
            return None
        from agentmem_stores.sources.fields import Fields

        given, moment = str(self.as_of), None
        with suppress(ValueError):
            moment = Fields({"date": given}, ["date"]).moment("date")
        if moment is None:
            raise InputError(f"--as-of {given!r} is not one clear date; write it as YYYY-MM-DD")
        return moment if ":" in given else moment.replace("T00:00:00", "T23:59:59")
