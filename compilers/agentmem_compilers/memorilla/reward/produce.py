"""From an environment to the bytes of a module: train it, and measure it beside its controls."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from agentmem_compilers.memorilla.lineage import Lineage
from agentmem_compilers.memorilla.produce import module_fields, new_module
from agentmem_compilers.memorilla.reward.environment import Environment
from agentmem_compilers.memorilla.reward.episodes import play
from agentmem_compilers.memorilla.reward.fit import fit_by_reward
from agentmem_compilers.memorilla.reward.policy import Policy
from agentmem_compilers.memorilla.reward.settings import RewardSettings
from agentmem_compilers.memorilla.shape import KIND, Usage
from agentmem_compilers.metrics import mean_interval
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Step
from agentmem_stores.artifact import encode_artifact
from agentmem_stores.hashing import content_hash

GAMES_PER_HELD_OUT_TASK = 4


def produce(
    settings: RewardSettings,
    environment: Environment,
    tasks: tuple[list[str], list[str]],
    inputs: str,
    runtime: Runtime,
) -> tuple[bytes, str]:
    """`tasks` are those to train on and those held out. Also returns the key of the checkpoint."""
    recipe, decoder, encoder, (training, held_out) = settings.recipe, runtime.decoder, runtime.encoder, tasks
    module = new_module(encoder.width, decoder, recipe.seed, slots=recipe.soft_tokens, document_layers=1)
    modules = {"history": None, "untrained": copy.deepcopy(module.to(decoder.device).eval()), "trained": module}
    policies = {name: Policy(decoder, encoder, variant) for name, variant in modules.items()}
    key, win_rates = content_hash(inputs, decoder.cache_key), {name: list[float]() for name in policies}
    with out_of_memory_advice("lower --turns"):
        fit_by_reward(policies["trained"], environment, training, recipe, key, runtime.progress)
        for done, task in enumerate(held_out, 1):
            for name, policy in policies.items():  # all use the same seed, so that differences are paired
                episodes = play(policy, environment, task, GAMES_PER_HELD_OUT_TASK, recipe.turns, f"test:{task}")
                win_rates[name].append(fmean(episode.is_won for episode in episodes))
            runtime.progress(Step("held-out games", done, len(held_out)))
    report = {
        "held_out": len(held_out),
        "control": {name: _figures(rates, win_rates["history"]) for name, rates in win_rates.items()},
    }
    usage = Usage("question", 0, False, encoder.document_prompt)
    lineage = Lineage()  # it read no document of a store
    fields = module_fields(module, usage, lineage, runtime, settings.out)
    fields |= {"recipe": asdict(recipe), "inputs": inputs, "report": report | {"trained_on": {"games": len(training)}}}
    tensors = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    return encode_artifact(KIND, fields, tensors | lineage.tensors()), key


def _figures(win_rates: Sequence[float], history_rates: Sequence[float]) -> dict[str, Any]:
    """Intervals are over tasks, since games of one task are alike."""
    gains = [rate - baseline for rate, baseline in zip(win_rates, history_rates, strict=True)]
    interval = [min(1.0, max(0.0, end)) for end in mean_interval(win_rates)]
    return {
        "score": fmean(win_rates),
        "interval": interval,
        "gain": fmean(gains),
        "gain_interval": [*mean_interval(gains)],
    }
