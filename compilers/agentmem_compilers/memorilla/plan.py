"""Whether a module is stale, and whether it passes the gate. Every input is checked here, before a model loads."""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.memorilla.games import Environment, open_environment
from agentmem_compilers.memorilla.module_file import ModuleFile, read_module, require_selector_shortlist
from agentmem_compilers.memorilla.options import GainError, ModuleOptions, ModuleRecipe, ModuleResult, RewardRecipe
from agentmem_compilers.memorilla.passages import PROSE_TOKENS
from agentmem_compilers.models.hub import require_same_model
from agentmem_compilers.models.runtime import ROLES
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.artifact import Artifact, is_safetensors
from agentmem_stores.artifact_kinds import DOCUMENT_STORE
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from agentmem_stores.errors import ArtifactError, InputError, ModelError, first_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.questions import QUESTION, Question
from agentmem_stores.sources.records import RecordKind
from agentmem_stores.sources.text import STDIN
from agentmem_stores.staleness import conflict_in, stale_reason

# These are the files of a published checkpoint.
_WEIGHTS = "memory.pt"
_CONFIG = "config.json"

_TASKS_PER_HELD_OUT = 4


@dataclass(kw_only=True)
class ModulePlan:
    """What the two ways of training share. The gate compares the held-out score of `condition` with `controls`."""

    condition: ClassVar[str]
    controls: ClassVar[tuple[str, ...]]

    job: ModuleOptions
    progress: Progress
    read: list[Path]
    skipped: list[str] = field(default_factory=list)
    inputs: str = ""  # the hash of all that decides the result
    current: ModuleFile | None = None  # what --out holds now
    conflict: ArtifactError | None = None  # why only --force may replace it
    holds_erased: bool = False  # whether it is withheld because a document was erased

    @property
    def is_stale(self) -> bool:
        is_current = self.current is not None and self.current.artifact.manifest.get("inputs") == self.inputs
        return not is_current or self.holds_erased or self.job.force or self.conflict is not None

    def staleness(self) -> Staleness:
        if not self.current or self.is_stale:
            return Staleness(stale_reason(self.job.target, self.conflict), {})
        result = self.result(self.current.artifact, "unchanged")
        self.report_doubts(result)
        return Staleness(None, result.record(), self.failed_gate(result))

    def result(self, artifact: Artifact, status: str) -> ModuleResult:
        report, parameters = artifact.field("report", dict), artifact.field("parameters", int)
        return ModuleResult(self.job.target, parameters, artifact.size, status, report, self.skipped, self.read)

    def failed_gate(self, result: ModuleResult) -> GainError | None:
        if (min_gain := self.job.min_gain) is None:
            if result.status == "unwritten" and (doubt := _ignoring(result)):
                remedy = f"give more questions, answer with {_best_text(result)}, or keep it with --min-gain -1"
                return GainError(f"{doubt}; {result.path} was not written, so {remedy}", result)
            return None
        scores = {name: figures["score"] for name, figures in result.report["control"].items()}
        score = scores[self.condition]
        for control in self.controls:
            if score - scores[control] < min_gain - 1e-9:
                failed = f"{self.condition} {score:.3f} is not {min_gain} above {control} {scores[control]:.3f}"
                return GainError(f"{failed}; {result.path} was not changed", result)
        return None

    def report_doubts(self, result: ModuleResult) -> None:
        report = result.report
        if (doubt := _ignoring(result)) and result.status != "unwritten":
            self.progress(Note(f"{doubt}; avoid --mode soft", warning=True))
        elif not doubt and (kinds := [kind for kind in report.get("left_to_text", ()) if kind in report["kinds"]]):
            self.progress(Note(f"the module was not shown to read {' or '.join(kinds)}, so hybrid gives that as text"))
        if not report.get("has_chooser", True):
            self.progress(
                Note("too few held-out questions to fit a chooser, so hybrid gives soft tokens and passages together")
            )


def _best_text(result: ModuleResult) -> str:
    """The flags for the mode that did best with no module. A tie goes to the one that leaves out the least."""
    flags = {"rag": "--mode rag", "passage": "--mode rag --passages 1", "sentence": "--mode sentence"}
    scores = {flags[mode]: result.report["control"][mode]["score"] for mode in flags}
    best = max(scores, key=scores.__getitem__)
    return f"{best}, which scored {scores[best]:.2f}"


def _ignoring(result: ModuleResult) -> str | None:
    if not (report := result.report).get("ignores_documents"):
        return None
    soft, wrong = (report["control"][name]["score"] for name in ("soft", "wrong"))
    return (
        f"the module ignores its documents, as far as can be told: {soft:.2f} with the right ones and "
        f"{wrong:.2f} with wrong ones, on {report['held_out']} question(s)"
    )


@dataclass(kw_only=True)
class DocumentPlan(ModulePlan):
    """Training starts from `earlier` (a module in our format), from `published` weights, or from scratch."""

    condition = "soft"
    controls = ("wrong",)

    store: Collection
    questions: list[Question] | None = None
    earlier: ModuleFile | None = None
    published: Path | None = None
    view: View = field(default_factory=View)  # the documents that the module may be trained and measured on
    holds_scoped_data: bool | None = False

    @property
    def chooses_variant(self) -> bool:
        job = self.job
        return not (job.variant or job.from_) and job.cosine_weight is None and job.shortlist is None

    @cached_property
    def builds_selector(self) -> bool:
        """Unless an option decides, a store whose text is mostly prose gets a selector."""
        if not self.chooses_variant:
            return self.job.variant == "tokens" or bool(self.earlier and self.earlier.selector)
        return 2 * self.store.tokens(self.view, PROSE_TOKENS) > self.store.tokens(self.view)


@dataclass(kw_only=True)
class RewardPlan(ModulePlan):
    condition = "trained"
    controls = ("history", "untrained")

    recipe: RewardRecipe
    environment: Environment
    training_tasks: list[str]
    held_out_tasks: list[str]


def plan_module(job: ModuleOptions, context: BuildContext) -> ModulePlan:
    plan: ModulePlan
    if job.env is not None:
        plan = _plan_by_reward(job, Path(job.env), context.progress)
    else:
        assert job.store is not None
        store = context.stack.enter_context(Collection(Path(job.store), DOCUMENT_STORE))
        plan = _plan_on_documents(job, store, context.progress)
    context.read.extend(plan.read)
    return plan


def _read_current(plan: ModulePlan) -> None:
    out, models = plan.job.target, plan.job.models
    if not out.exists():
        return
    if not out.is_file() or (out.stat().st_size and not is_safetensors(out)):
        raise InputError(f"--out {out} exists and is not a module; name a file, such as module.safetensors")

    def read() -> None:
        plan.current = read_module(out)
        artifact = plan.current.artifact
        for role in ROLES:
            require_same_model(out, role, artifact.identity(role), getattr(models, role), artifact.location(role))

    plan.conflict = conflict_in(read)


def _plan_by_reward(job: ModuleOptions, env: Path, progress: Progress) -> RewardPlan:
    environment, files = open_environment(env)
    recipe = RewardRecipe(**job.chosen(RewardRecipe))
    shuffled = sorted(set(environment.tasks), key=content_hash)
    if not (count := min(recipe.held_out, len(shuffled) // _TASKS_PER_HELD_OUT)):
        needed = f"at least {_TASKS_PER_HELD_OUT} are needed to hold one out"
        raise InputError(f"--env has {len(shuffled)} task(s), but {needed}")
    training, held_out = shuffled[count:], shuffled[:count]
    contents = [content_hash(path.read_bytes()) for path in files]
    plan = RewardPlan(
        job=job,
        progress=progress,
        read=[env, *files],
        inputs=content_hash(contents, (training, held_out), asdict(recipe)),
        recipe=recipe,
        environment=environment,
        training_tasks=training,
        held_out_tasks=held_out,
    )
    _read_current(plan)
    return plan


def _plan_on_documents(job: ModuleOptions, store: Collection, progress: Progress) -> DocumentPlan:
    if not store.count():
        raise InputError(f"{store.path} is empty; add to it with `agentmem encode-docs`")
    plan = DocumentPlan(job=job, progress=progress, read=[store.path / DATABASE], store=store)
    if job.qa:
        records = job.read(job.qa, _question_in(store), progress)
        plan.questions, plan.skipped = records.items, records.skipped
        if Path(job.qa) != STDIN:
            plan.read.append(Path(job.qa))
    start = _read_start(plan, str(job.from_)) if job.from_ else None
    scoping = _limit_to_shared(plan)
    if plan.builds_selector:
        require_selector_shortlist(job.shortlist)
        if job.cosine_weight is not None:
            raise InputError("a module of --variant tokens has no cosine prior; drop --cosine-weight")
    questions = [
        ([message.record() for message in question.messages], question.answers, question.doc_ids, question.scope)
        for question in plan.questions or ()
    ]
    # Only the options that the user set count, so that a module is up to date on a machine with other defaults.
    chosen = job.chosen(ModuleRecipe)
    plan.inputs = content_hash(store.content_hash(), store.space.query_prompt, questions, start, chosen, *scoping)
    _read_current(plan)
    plan.holds_erased = bool(plan.current and plan.current.guard(store).erasure())
    return plan


def _question_in(store: Collection) -> RecordKind[Question]:
    """The records of --qa. A question that names documents of a scope gets that scope."""

    def checked(fields: Fields, number: int) -> Question:
        question = QUESTION.build(fields, number)
        reference = question.extra.get("reference")
        if not (question.answers or reference):
            raise fields.error("answers", "(or answer) is missing, so there is nothing to train on")
        scopes = {question.scope or ""}
        for id in question.doc_ids:
            if (record := store.record(id)) is None:
                raise fields.error("doc_ids", f"names {id!r}, which {store.path} does not have")
            scopes.add(record.scope)
        if len(scopes := scopes - {""}) > 1:
            raise fields.error("doc_ids", f"mixes the scopes {' and '.join(sorted(scopes))}")
        scope = next(iter(scopes), None)
        if not question.doc_ids and not store.count(View(scope)):
            raise fields.error("scope", f"is needed, and must be one that {store.path} has")
        return replace(question, answers=question.answers or (str(reference),), scope=scope)

    return replace(QUESTION, build=checked)


def _limit_to_shared(plan: DocumentPlan) -> list[object]:
    """Leave scoped data out of training unless the user allows it, and return what that adds to the inputs' hash.

    All scopes use one module, which can repeat its training data.
    """
    job, store = plan.job, plan.store
    scoped_documents = store.count() - store.count(View())
    shared = [question for question in plan.questions or () if not question.scope]
    scoped_questions = len(plan.questions or ()) - len(shared)
    plan.holds_scoped_data = plan.earlier.holds_scoped_data if plan.earlier else False
    is_import = plan.published and not (job.qa or job.steps or job.warm_steps)
    if is_import or not (scoped_questions if job.qa else scoped_documents):
        plan.view = View(all_scopes=True)
        return []
    if job.train_on_scoped:
        plan.view, plan.holds_scoped_data = View(all_scopes=True), True
        return ["with scoped data"]
    description = (
        f"{scoped_questions:,} question(s) of {job.qa}"
        if job.qa
        else f"{scoped_documents:,} document(s) of {store.path}"
    )
    if not (shared if job.qa else store.count(View())):
        raise InputError(
            f"all {description} have a scope, and a module could tell them to other scopes; train on documents without "
            "one, or accept that with --train-on-scoped"
        )
    left_out = f"{description} have a scope, and are left out of training; see --train-on-scoped"
    plan.progress(Note(left_out, warning=True))
    plan.questions = shared if job.qa else None
    return ["without scoped data"]


def _read_start(plan: DocumentPlan, name: str) -> list[str]:
    """Put what --from names in the plan, and return the hashes of its files."""
    path = _find_start(name, plan.progress)
    if path.resolve() == plan.job.target.resolve():
        raise InputError("--from and --out are one file; give each stage a file of its own")
    if is_safetensors(path):
        plan.earlier, files = read_module(path), [path]
        if erasure := plan.earlier.guard(plan.store).erasure():
            raise ArtifactError(f"--from {path} {erasure}; build that module again first, or drop --from")
    else:
        plan.published, files = path, [file for file in (path, path.with_name(_CONFIG)) if file.exists()]
    plan.read += files
    return [_file_hash(file) for file in files]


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
