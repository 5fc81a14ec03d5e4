"""The prompt that each role of a latent team gets."""

from dataclasses import replace

from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.team.settings import TeamSettings


def role_prompts(decoder: Decoder, settings: TeamSettings, request: Request, turn_end: list[int]) -> list[Prompt]:
    """Return one prompt for each role. The team puts `turn_end` between them.

    In a conversation, a role that sees earlier ones gets only its instruction, as the user's next turn. Chat models are
    trained on that form, and never on a second system turn. The last role gets the question again, because a small
    model otherwise goes on with the plan.
    """
    separate, members = settings.requests(request), settings.roles.members
    if settings.framing == "separate":
        return [*map(decoder.prompt, separate)]
    prompts = []
    for index, (role, alone) in enumerate(zip(members, separate, strict=True)):
        if index == 0 or (settings.roles.hierarchical and index < len(members) - 1):
            question = replace(request.turns[-1], content=with_text(request.question, role.instruction))
            prompts.append(decoder.prompt(replace(alone, system=request.system, turns=(*request.turns[:-1], question))))
        else:
            is_last = index == len(members) - 1
            tokens = decoder.chat.encode_follow_up(with_text(role.instruction, request.question if is_last else ""))
            prompts.append(Prompt(tokens[shared_length(tokens, turn_end) :], hooks=alone.hooks))
    return prompts
