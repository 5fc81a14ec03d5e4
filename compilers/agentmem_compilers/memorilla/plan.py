"""Whether a module is stale. Every input is checked here, before a model loads."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.memorilla.examples import read_qa
from agentmem_compilers.memorilla.settings import ModuleSettings, require_selector_shortlist
from agentmem_compilers.memorilla.shape import ModuleFile, read_module
from agentmem_compilers.models.locate import require_same_model
from agentmem_compilers.models.runtime import ROLES
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.artifact import is_safetensors
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from agentmem_stores.errors import ArtifactError, InputError, ModelError, first_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.text import STDIN
from agentmem_stores.staleness import conflict_in

_WEIGHTS, _CONFIG = "memory.pt", "config.json"


@dataclass
class Plan:
    """Training starts from `earlier` (a module in our format), from `published` weights, or from scratch.

    `current` is the module that --out holds now, and `inputs` hashes all that decides the result.
    """

    settings: ModuleSettings
    questions: list[Question] | None = None
    earlier: ModuleFile | None = None
    published: Path | None = None
    current: ModuleFile | None = None
    conflict: ArtifactError | None = None
    inputs: str = ""
    read: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    view: View = field(default_factory=View)  # the documents that the module may be trained and measured on
    holds_scoped_data: bool | None = False
    holds_erased: bool = False  # whether `current` is withheld because a document was erased

    @property
    def builds_selector(self) -> bool:
        return self.settings.variant == "tokens" or bool(self.earlier and self.earlier.selector)

    @property
    def is_stale(self) -> bool:
        is_current = self.current is not None and self.current.artifact.manifest.get("inputs") == self.inputs
        return not is_current or self.holds_erased or self.settings.force or self.conflict is not None


def plan_module(settings: ModuleSettings, store: Collection, progress: Progress) -> Plan:
    if not store.count():
        raise InputError(f"{store.path} is empty; add to it with `agentmem encode-docs`")
    plan, start = Plan(settings, read=[store.path / DATABASE]), None
    if settings.qa:
        records = read_qa(settings, store, progress)
        plan.questions, plan.skipped = records.items, records.skipped
        plan.read += [settings.qa] if settings.qa != STDIN else []
    if settings.start:
        path = _find_start(settings.start, progress)
        if path.resolve() == settings.out.resolve():
            raise InputError("--from and --out are one file; give each stage a file of its own")
        if is_safetensors(path):
            plan.earlier, files = read_module(path), [path]
            if erasure := plan.earlier.guard(store).erasure():
                raise ArtifactError(f"--from {path} {erasure}; build that module again first, or drop --from")
        else:
            plan.published, files = path, [file for file in (path, path.with_name(_CONFIG)) if file.exists()]
        plan.read += files
        start = [_file_hash(file) for file in files]
    if plan.builds_selector:
        require_selector_shortlist(settings.shortlist)
        if settings.cosine_weight is not None:
            raise InputError("a module of --variant tokens has no cosine prior; drop --cosine-weight")
    scoping = _limit_to_shared(plan, store, progress)
    questions = [
        ([message.record() for message in question.messages], question.answers, question.doc_ids, question.scope)
        for question in plan.questions or ()
    ]
    plan.inputs = content_hash(
        store.content_hash(), store.space.query_prompt, questions, start, settings.chosen(), *scoping
    )
    _read_current(plan)
    plan.holds_erased = bool(plan.current and plan.current.guard(store).erasure())
    return plan


def _limit_to_shared(plan: Plan, store: Collection, progress: Progress) -> list[object]:
    """Leave scoped data out of training unless the user allows it, and return what that adds to the inputs' hash.

    All scopes use one module, which can repeat its training data.
    """
    settings, scoped_documents = plan.settings, store.count() - store.count(View())
    shared = [question for question in plan.questions or () if not question.scope]
    scoped_questions = len(plan.questions or ()) - len(shared)
    plan.holds_scoped_data = plan.earlier.holds_scoped_data if plan.earlier else False
    is_import = plan.published and not (settings.qa or settings.steps or settings.warm_steps)
    if is_import or not (scoped_questions if settings.qa else scoped_documents):
        plan.view = View(all_scopes=True)
        return []
    if settings.train_on_scoped:
        plan.view, plan.holds_scoped_data = View(all_scopes=True), True
        return ["with scoped data"]
    description = (
        f"{scoped_questions:,} question(s) of {settings.qa}"
        if settings.qa
        else f"{scoped_documents:,} document(s) of {store.path}"
    )
    if not (shared if settings.qa else store.count(View())):
        raise InputError(
            f"all {description} have a scope, and a module could tell them to other scopes; train on documents without "
            "one, or accept that with --train-on-scoped"
        )
    progress(Note(f"{description} have a scope, and are left out of training; see --train-on-scoped", warning=True))
    plan.questions = shared if settings.qa else None
    return ["without scoped data"]


def _read_current(plan: Plan) -> None:
    out, models = plan.settings.out, plan.settings.models
    if not out.exists():
        return
    if not out.is_file() or (out.stat().st_size and not is_safetensors(out)):
        raise InputError(f"--out {out} exists and is not a module; name a file, such as module.safetensors")

    def read() -> None:
        plan.current = current = read_module(out)
        for role in ROLES:
            stored = current.artifact.identity(role)
            require_same_model(out, role, stored, getattr(models, role), current.location(role))

    plan.conflict = conflict_in(read)


def _find_start(name: str, progress: Progress) -> Path:
    """The weights that --from names: a file, a folder, or OWNER/REPOSITORY/SUBFOLDER on the hub."""
    if (path := Path(name)).exists():
        if path.is_dir() and not (path / _WEIGHTS).is_file():
            stages = ", ".join(str(found.parent) for found in sorted(path.glob(f"*/{_WEIGHTS}")))
            raise InputError(f"--from {name} has no {_WEIGHTS}" + (f"; choose one of {stages}" if stages else ""))
        return path / _WEIGHTS if path.is_dir() else path
    parts = name.split("/")
    if len(parts) < 2 or name.startswith((".", "/", "~")) or Path(parts[0]).exists():
        raise InputError(f"--from {name} does not exist")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    repository, wanted = "/".join(parts[:2]), ["/".join([*parts[2:], file]) for file in (_WEIGHTS, _CONFIG)]
    try:
        cached = [try_to_load_from_cache(repository, file) for file in wanted]
        if all(isinstance(file, str) for file in cached):
            return Path(str(cached[0]))
        progress(Note(f"fetching {name} from the hub"))
        path = Path(snapshot_download(repository, allow_patterns=wanted)) / wanted[0]
    except Exception as error:  # the hub client lets its HTTP library's errors through
        raise ModelError(
            f"--from {name} is not a folder, and the hub did not supply it: {first_line(error)}"
        ) from error
    if not path.is_file():
        raise ModelError(f"{repository} has no {wanted[0]}; add the subfolder, as in {repository}/stage3")
    return path


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
