"""The team benchmark's results as tables."""

from statistics import fmean

from benchmarks.harness import paired_difference, percent
from benchmarks.team_answers import TEST_BATCHES

_TEAM, _OURS = "latent team", "latent team, compiled skill"
_COSTS = ("tokens read", "written", "seconds")


def tables(tested, controls, compiled):
    whole = {name: rows for name, rows in tested.items() if len(rows) == sum(TEST_BATCHES)}
    fewest = min(map(len, tested.values()))
    beside_rivals = {name: rows[:fewest] for name, rows in tested.items() if name not in controls}
    beside_controls = {name: tested[name][:fewest] for name in (_TEAM, *controls)}
    keys = ("held_out_prompts", "fidelity_before", "fidelity")
    return [
        _against(_TEAM, beside_controls),
        _against(_TEAM, whole),
        _against(_OURS, beside_rivals),
        (
            ("prompts", "fidelity in the team, trained alone", "trained in it"),
            [[f"{compiled['team'][key]:.3g}" for key in keys]],
        ),
    ]


def _against(reference, conditions):
    def column(name, key):
        return [row[key] for row in conditions[name]]

    rows = []
    for name in conditions:
        lead = paired_difference(column(name, "right"), column(reference, "right")) if name != reference else ""
        tokens = (f"{fmean(column(name, key)):,.0f}" for key in ("prompt_tokens", "new_tokens"))
        seconds = fmean(column(name, "seconds"))
        times = (f"{seconds:.1f}", f"{seconds / fmean(column(reference, 'seconds')):.2f}")
        rows.append((name, percent(fmean(column(name, "right"))), lead, *tokens, *times))
    return (f"{len(conditions[reference])} problems", "% right", f"against the {reference}", *_COSTS, "ratio"), rows
