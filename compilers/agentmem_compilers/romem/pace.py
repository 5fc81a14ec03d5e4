"""Sizing rounds to fit `--max-minutes`, from what episodes have cost so far."""

from dataclasses import dataclass

PILOT_EPISODES = 12
_FEWEST, _HELD_OUT_SHARE, _MARGIN = 8, 0.25, 0.9


@dataclass(frozen=True)
class RoundSize:
    episodes: int
    held_out: int


def first_size(full: RoundSize, episode_seconds: float, seconds_left: float, rounds: int) -> RoundSize:
    """A held-out task costs about what an episode does, but mostly once: later rounds find its replies cached."""
    affordable = _MARGIN * seconds_left / max(episode_seconds, 1e-6)
    held_out = _within(_HELD_OUT_SHARE * affordable, full.held_out)
    return RoundSize(_within((affordable - held_out) / rounds, full.episodes), held_out)


def next_size(full: RoundSize, last: RoundSize, last_seconds: float, seconds_left: float, rounds: int) -> RoundSize:
    """`rounds` are still to run. The held-out tasks stay the same, so that rounds can be compared."""
    growth = _MARGIN * seconds_left / rounds / max(last_seconds, 1e-6)
    return RoundSize(_within(growth * last.episodes, full.episodes), last.held_out)


def _within(count: float, most: int) -> int:
    return min(max(int(count), _FEWEST), most)
