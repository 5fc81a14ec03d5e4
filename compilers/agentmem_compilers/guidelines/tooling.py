"""Knowledge of developer tools: which are rivals, which one some advice favours, and which files show their use."""

import re

from agentmem_stores.guidelines.wording import subject_stems

RIVALS = (
    ("npm", "pnpm", "yarn", "bun"),
    ("pip", "uv", "poetry", "conda", "pipenv", "pdm"),
    ("pytest", "unittest"),
    ("jest", "vitest", "mocha"),
    ("mvn", "gradle"),
    ("tabs", "spaces"),
)
_PYTHON = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "*.py")
MARKERS = {
    **dict.fromkeys(("npm", "npx", "node", "jest", "vitest", "tsc"), ("package.json",)),
    **dict.fromkeys(("python", "python3", "pip", "pytest", "ruff", "mypy"), _PYTHON),
    "pnpm": ("pnpm-lock.yaml", "pnpm-workspace.yaml"),
    "yarn": ("yarn.lock",),
    "bun": ("bun.lock*",),
    "uv": ("uv.lock", "uv.toml"),
    "poetry": ("poetry.lock",),
    "conda": ("environment.y*ml",),
    "cargo": ("Cargo.toml",),
    "go": ("go.mod",),
    "mvn": ("pom.xml",),
    "gradle": ("build.gradle*",),
    "bundle": ("Gemfile",),
    "dotnet": ("*.sln", "*.csproj"),
    "make": ("[Mm]akefile",),
    "docker": ("Dockerfile*", "*compose*.y*ml"),
    "git": (".git",),
}
_ALSO_WORDS = {"go", "make", "node", "bundle", "poetry"}
_PURPOSE = re.compile(r'(?i),? to (?:avoid|prevent)\b.*|"[^"]*"')
_REPLACED = re.compile(r"^When you call (.*?), (call .* instead)\b(?! of)")
_CLAUSE_END = re.compile(r"(?:[;,:]|\.(?=\s)| but | and (?=(?:use|run|call)\b))(?=[^`]*(?:`[^`]*`[^`]*)*$)")
_AGAINST = re.compile(
    r"(?i)(?<![\w-])(?:not|never|no|don['\u2019]t|avoid|stop|without|instead of|rather than|leave out|over)(?![\w-])"
)
_COMMON_WORDS = subject_stems(
    "when you call first run use using we here instead repo repository project pass set rather than stop"
)
_MAX_ADVICE = 1000


def are_rivals(program: str, other: str) -> bool:
    return program != other and any(program in rivals and other in rivals for rivals in RIVALS)


def programs_in(text: str) -> set[str]:
    """Return the known programs that a text names. One that is also an English word must start a span of code."""
    in_code, anywhere = re.findall(r"`([\w.]+)[^`]*`", text), re.findall(r"\w+", text.lower())
    return (set(in_code) | (set(anywhere) - _ALSO_WORDS)) & MARKERS.keys()


def sides_of(advice: str) -> tuple[str, str]:
    """Return the words that advice is for and those it is against. "Use pnpm, not npm" gives "use pnpm" and "npm"."""
    plain = _REPLACED.sub(r"\2 of \1", _PURPOSE.sub("", advice[:_MAX_ADVICE]))
    clauses = [_AGAINST.split(clause, maxsplit=1) for clause in _CLAUSE_END.split(plain.casefold())]
    return " ".join(parts[0] for parts in clauses), " ".join(part for parts in clauses for part in parts[1:])


def rivals_in(text: str) -> set[str]:
    words = re.findall(r"(?<![\w./-])\w+(?![\w/-]|\.\w)", text.replace("uv pip", "uv"))
    return {rival for rivals in RIVALS for rival in rivals if rival in words}


def substance_of(advice: str) -> frozenset[str]:
    """Return the stems of some advice, without its stated reason and the words that most advice has."""
    return subject_stems(" ".join(sides_of(advice))) - _COMMON_WORDS


def is_only_a_choice(advice: str) -> bool:
    """Return whether the advice says little more than which of some rival programs to use."""
    named = subject_stems(" ".join(rivals_in(advice.casefold())))
    return bool(choices_in(advice)) and len(substance_of(advice) - named) <= 1


def choices_in(advice: str) -> tuple[tuple[str, str], ...]:
    """Return the advice's choices among rival programs. "Use pytest" gives (("pytest or unittest", "pytest"),)."""
    wanted = rivals_in(sides_of(advice)[0])
    chosen = ((rivals, wanted.intersection(rivals)) for rivals in RIVALS)
    return tuple((" or ".join(rivals), min(choice)) for rivals, choice in chosen if len(choice) == 1)
