"""A whole prompt, soft tokens included, as the input embeddings that another engine can run."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

from agentmem_compilers.agent.setup import AgentSettings, open_agent
from agentmem_compilers.progress import Progress, silent
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question


def completion_bodies(
    settings: AgentSettings, questions: Sequence[Question], progress: Progress = silent
) -> Iterator[dict[str, Any]]:
    """For each question, a body for vLLM's /v1/completions. That route applies no template, so these have it."""
    if not settings.models.is_local or settings.team:
        raise InputError("a prompt's embeddings come from one local model; drop --base-url and --team")
    if settings.skills and not settings.as_text:
        raise InputError("a compiled skill acts inside the model's layers, which no prompt can do; add --as-text")
    with open_agent(settings, progress, questions) as agent:
        import torch

        from agentmem_compilers.models.generate import LocalWriter

        assert isinstance(agent.writer, LocalWriter)
        decoder, requests = agent.writer.decoder, agent.prepare(questions)[0]
        if any(request.weights for request in requests):
            raise InputError(f"a prompt cannot carry the adapter of {settings.facts}; add --no-adapter")
        for request in requests:
            with torch.no_grad():
                embedded = decoder.embed([decoder.prompt(request)])[0][0]  # [T, D]
            torch.save(embedded.cpu().clone(), saved := io.BytesIO())  # vLLM takes no other format
            yield {
                "model": decoder.identity.name,
                "prompt": "",
                "prompt_embeds": base64.b64encode(saved.getvalue()).decode(),
                "max_tokens": settings.decoding.max_new_tokens,
                "temperature": settings.decoding.temperature,
            }
