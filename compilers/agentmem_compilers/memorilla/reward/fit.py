"""Group-relative policy gradients, through the frozen model and into the module.

    A_i  = (R_i - mean R) / std R        over a group of games of one task
    loss = -Σ_i Σ_t A_i log π(a_it | s_it) / the number of choices

Each group serves for one step, so the policy is the one that played and GRPO's clipping would never act.
"""

import random
from collections.abc import Sequence
from statistics import fmean, pstdev

import torch
from torch import Tensor

from agentmem_compilers.memorilla.reward.environment import Environment
from agentmem_compilers.memorilla.reward.episodes import Episode, play
from agentmem_compilers.memorilla.reward.policy import Policy, Situation
from agentmem_compilers.memorilla.reward.settings import RewardRecipe
from agentmem_compilers.models.training.loop import TrainingPlan, train
from agentmem_compilers.models.training.processes import in_every_process, local_shard
from agentmem_compilers.progress import Progress


def group_loss(policy: Policy, episodes: Sequence[Episode]) -> Tensor:
    """A surrogate loss with the same gradient as the policy loss.

    The model's graph is freed after each situation, so only one is held at a time, however long the games.
    """
    rewards, choice_count = [episode.reward for episode in episodes], sum(len(episode.choices) for episode in episodes)
    mean, spread = fmean(rewards), pstdev(rewards)
    weights: dict[Situation, Tensor] = {}  # each [A]
    for episode in episodes if spread else ():
        for situation, choice in episode.choices:
            action_weights = weights.setdefault(
                situation, torch.zeros(len(situation.actions), device=policy.decoder.device)
            )
            action_weights[choice] += (episode.reward - mean) / spread / choice_count
    assert policy.module
    total = 0 * policy.module.output.bias.sum()
    for situation, weight in weights.items():
        if len(weight) > 1 and (soft := policy.soft_tokens(situation)) is not None:
            loss = -weight @ policy.log_probabilities(situation, detached := soft.detach().requires_grad_())
            total = total + (soft * torch.autograd.grad(loss, detached)[0]).sum()
    return total


@in_every_process
def fit_by_reward(
    policy: Policy, environment: Environment, tasks: Sequence[str], recipe: RewardRecipe, key: str, progress: Progress
) -> None:
    """Train in place, with no dropout, so that the policy that learns is the one that played."""

    def loss_of_batch(number: int) -> Tensor:
        epoch, index = divmod(number, len(tasks))
        task = random.Random(f"{recipe.seed}:{epoch}").sample(tasks, len(tasks))[index]
        local_tasks, share = local_shard([task], turn=number)
        if not local_tasks:
            return torch.zeros(())
        episodes = play(policy, environment, task, recipe.group, recipe.turns, f"{recipe.seed}:{number}")
        return share * group_loss(policy, episodes)

    module = policy.module
    assert module
    optimizer = torch.optim.AdamW(module.eval().requires_grad_().parameters(), recipe.learning_rate, weight_decay=0.01)
    plan = TrainingPlan(key, "playing", recipe.steps, recipe.batch_size)
    train(module, optimizer, loss_of_batch, plan, progress, frozen=policy.decoder.model, dtype=policy.decoder.dtype)
    module.requires_grad_(False)
