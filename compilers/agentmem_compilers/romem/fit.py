"""The learning step: fine-tune both operators and the profile map on the best rollouts.

write: cross-entropy of the winning notes
read:  -(best - worst reward) * log P(a best layout | one of those tried)
       + cross-entropy of a short context that won
"""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentmem_compilers.models.decoder import Prompt
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.kv import BatchCache
from agentmem_compilers.models.processes import from_leader, in_every_process, own_share
from agentmem_compilers.models.training import TrainingPlan, train
from agentmem_compilers.progress import Progress
from agentmem_compilers.romem.forms import LAYOUTS
from agentmem_compilers.romem.network import READ, WRITE
from agentmem_compilers.romem.operators import CONTEXT_TOKENS, NOTE_TOKENS, Operators
from agentmem_compilers.romem.rollouts import Lesson
from agentmem_compilers.romem.settings import Recipe

_ROWS, _LAYOUT_RATE = 4, 1e-2


@in_every_process
def fit_operators(
    operators: Operators,
    writing: Sequence[Lesson],
    reading: Sequence[Lesson],
    recipe: Recipe,
    key: str,
    progress: Progress,
) -> None:
    """`epochs` passes over the read lessons of all rounds, with as many write lessons beside them."""
    network, chance = operators.network, random.Random(key)
    turns = [(name, chance.sample(own, len(own))) for name, own in ((WRITE, writing), (READ, reading)) if own]
    steps = math.ceil(recipe.epochs * len(turns[-1][1]) / _ROWS)

    def loss_of_batch(number: int) -> Tensor:
        from_leader(operators.pause)
        step, turn = divmod(number, len(turns))
        name, lessons = turns[turn]
        return _loss(operators, name, [lessons[(step * _ROWS + row) % len(lessons)] for row in range(_ROWS)])

    groups = [
        {"params": [*network.adapters, *network.map.prefix.parameters()], "lr": recipe.learning_rate},
        {"params": [*network.map.layout.parameters()], "lr": _LAYOUT_RATE},
    ]
    plan = TrainingPlan(key, "training the operators", steps, accumulate=len(turns))
    with out_of_memory_advice("use a smaller --model"):
        trained = nn.ModuleList([network.adapters, network.map])
        train(trained, torch.optim.Adam(groups), loss_of_batch, plan, progress, dtype=operators.decoder.dtype)


def _loss(operators: Operators, name: str, lessons: Sequence[Lesson]) -> Tensor:
    decoder = operators.decoder
    operators.network.switch(name)
    replies = [decoder.chat.encode_text(own.target) + decoder.end_of_turn if own.target else [] for own in lessons]
    replies = [own if len(own) <= (NOTE_TOKENS if name == WRITE else CONTEXT_TOKENS) else [] for own in replies]
    (lessons, row_share), (replies, token_share) = own_share(lessons), own_share(replies, len)
    if not (profiles := [lesson.profile for lesson in lessons]):
        return torch.zeros(())
    prompts = [*map(decoder.prompt, operators.requests(name, profiles, [lesson.shown for lesson in lessons]))]
    whole = [
        Prompt(p.tokens + own, 0, (), p.soft_tokens, p.soft_start) for p, own in zip(prompts, replies, strict=True)
    ]
    hidden = decoder.run(*decoder.embed(whole), BatchCache([[]] * len(whole), decoder.device))  # [B, T, D]
    states = [row[-len(reply) - 1 :] for row, reply in zip(hidden, replies, strict=True)]  # from the prompt's last on
    tokens = torch.tensor([token for reply in replies for token in reply], dtype=torch.long, device=decoder.device)
    logits = decoder.logits(torch.cat([own[:-1] for own in states]))  # [R, V]
    loss = token_share * functional.cross_entropy(logits, tokens, reduction="sum") / max(1, len(tokens))
    if name == WRITE:
        return loss
    logits = operators.network.map.layout_logits(torch.stack([own[0] for own in states]), operators.placed(profiles))
    rewards = [[lesson.rewards.get(str(layout), math.nan) for layout in LAYOUTS] for lesson in lessons]
    return loss + row_share * layout_loss(logits, logits.new_tensor(rewards))


def layout_loss(logits: Tensor, rewards: Tensor) -> Tensor:
    """Both [B, L]; the reward of a layout that was not tried is NaN. Raw competes too, so no reader has to lose."""
    best, worst = rewards.nan_to_num(-math.inf).amax(dim=-1), rewards.nan_to_num(math.inf).amin(dim=-1)
    tried, winning = (logits.masked_fill(~own, -math.inf) for own in (~rewards.isnan(), rewards == best[:, None]))
    return ((best - worst) * (tried.logsumexp(dim=-1) - winning.logsumexp(dim=-1))).mean()
