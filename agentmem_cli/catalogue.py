"""The list of commands. Each is imported and built on first use, so that starting one does not pay for the rest."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

from typer.core import TyperGroup


class Listing(NamedTuple):
    """A command as --help lists it.

    `build` names a `Build` class in `agentmem_compilers`, which is all that such a command needs. Any other command has
    a module in `commands`. A command that `is_launchable` shares its work among the processes of a launcher.
    """

    name: str
    summary: str
    build: str | None = None
    is_launchable: bool = False


GROUPS = {
    "Build a memory": (
        Listing(
            "compile-skill",
            "Compile skills, or an agent's prompt and tools, into 9,600 bytes each.",
            build="skill.job:CompileSkill",
            is_launchable=True,
        ),
        Listing(
            "encode-docs",
            "Encode documents into a store, touching only those that changed.",
            build="documents.job:EncodeDocs",
            is_launchable=True,
        ),
        Listing(
            "build-memorilla",
            "Train or import a module that reads documents as soft tokens.",
            build="memorilla.job:BuildMemorilla",
            is_launchable=True,
        ),
        Listing(
            "route",
            "Add facts and conversations to a store, keeping searchable only the facts that the model lacks.",
            build="facts.routing.job:Route",
        ),
        Listing(
            "consolidate",
            "Train the stored facts into a LoRA adapter, and evict those that it learns.",
            build="facts.consolidation.job:Consolidate",
            is_launchable=True,
        ),
        Listing(
            "extract-guidelines",
            "Learn guidelines from the logs that an agent already writes.",
            build="guidelines.job:ExtractGuidelines",
        ),
        Listing(
            "train-romem",
            "Train the operators that carry notes from any model to any other.",
            build="romem.job:TrainRomem",
            is_launchable=True,
        ),
    ),
    "Use and measure memories": (
        Listing("ask", "Answer questions, with memories or with the bare model."),
        Listing("chat", "Talk with a model and its memories, one line a turn."),
        Listing(
            "serve",
            "Answer OpenAI chat requests with memories, by the local model or through the server at --base-url.",
        ),
        Listing("mcp", "Offer stores as tools to an MCP client, over stdin and stdout."),
        Listing("search", "Find passages by meaning and by words."),
        Listing("deliver", "Print the guidelines for a task, within a budget of tokens."),
        Listing("romem", "Write a model's step to a bank, or read the bank for another model."),
        Listing("eval", "Score a memory beside three controls: none, text and wrong."),
    ),
    "Take them to other tools": (
        Listing(
            "export",
            "Write a skill or a fact store as an adapter, or guidelines as text.",
            build="workflows.exporting.job:Export",
        ),
        Listing("export-prompt", "Print a prompt with its soft tokens as a request body for vLLM's /v1/completions."),
    ),
    "Learn by attempting tasks": (
        Listing(
            "mine-skills",
            "Write skills from solved and failed attempts, and keep those that help on held-out tasks.",
            build="workflows.mining.job:MineSkills",
        ),
        Listing(
            "evolve",
            "Improve guidelines by attempting tasks: generate, reflect, curate.",
            build="guidelines.job:Evolve",
        ),
        Listing("calibrate", "Try delivery settings on held-out tasks, and save the best for the model."),
    ),
    "Look after guidelines": (
        Listing("hook", "Give Claude Code or Codex its lessons, and learn from each session as it ends."),
        Listing("review", "Show guidelines with their evidence, or add a decision to the review file."),
        Listing("feedback", "Count guidelines as helpful or harmful."),
        Listing("diff", "Show which guidelines or skills were added, removed and changed."),
        Listing("import-playbook", "Add an ACE playbook's bullets, with their counters, to a guideline store."),
    ),
    "Look after facts": (
        Listing("history", "Show a fact's versions, oldest first, and when each held."),
        Listing("rollback", "Undo the last consolidation, or go back to a skill's last version."),
        Listing("migrate", "Move a fact store to another model, by routing its whole ledger again."),
    ),
    "Projects, stores and this machine": (
        Listing("init", "Write a small project: pinned models, sample sources, a Makefile and a GitHub workflow."),
        Listing("inspect", "Show what an artifact holds, without loading a model."),
        Listing("verify", "Check an artifact's checksums."),
        Listing(
            "merge", "Join stores that separate jobs built, in any order, with no model.", build="workflows.merge:Merge"
        ),
        Listing("forget", "Erase records from a store: their text, their vectors, and cached model output."),
        Listing("cache", "Show the size of the cache of model replies and checkpoints, or clear it."),
        Listing("doctor", "Show the device, versions and FAISS build, and what to fix."),
    ),
}
LISTINGS = {listing.name: listing for listings in GROUPS.values() for listing in listings}
NAMES = tuple(LISTINGS)


class Catalogue(TyperGroup):
    """Behaves as a group that was given every command of `LISTINGS`."""

    @property
    def commands(self) -> MutableMapping[str, Any]:
        return {name: self.get_command(None, name) for name in (*NAMES, *self._built)}

    @commands.setter
    def commands(self, given: MutableMapping[str, Any]) -> None:
        self._built = dict(given)

    def add_command(self, cmd: Any, name: str | None = None) -> None:
        self._built[name or cmd.name] = cmd

    def list_commands(self, ctx: Any) -> list[str]:
        return list(dict.fromkeys([*NAMES, *self._built]))

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in LISTINGS and cmd_name not in self._built:
            from agentmem_cli.command import make_command

            listing = LISTINGS[cmd_name]
            self.add_command(make_command(listing.name, listing.summary, listing.build))
        return self._built.get(cmd_name)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """A long summary is wrapped, where typer would cut it off."""
        width = max(map(len, NAMES))
        for title, listings in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(listing.name.ljust(width), listing.summary) for listing in listings])
