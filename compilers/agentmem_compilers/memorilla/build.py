"""Carrying out a plan: train the module if it is stale, apply the gate, and write it in one step.

An up-to-date build needs no torch, so the code that trains is imported only once the models are found.
"""

from dataclasses import replace

from agentmem_compilers.memorilla.options import ModuleResult
from agentmem_compilers.memorilla.plan import DocumentPlan, ModulePlan, RewardPlan
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_compilers.progress import Note
from agentmem_stores.artifact import decode_artifact
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.cache import CHECKPOINTS, Cache
from agentmem_stores.errors import InputError
from agentmem_stores.staleness import require_replaceable

Trained = tuple[bytes, tuple[str, ...]]
"""A module's file, and the keys of the checkpoints to remove once it is written."""


def build_module(plan: ModulePlan) -> ModuleResult:
    result = plan.result(plan.current.artifact, "unchanged") if plan.current and not plan.is_stale else _built(plan)
    plan.report_doubts(result)
    if failure := plan.failed_gate(result):
        raise failure
    return result


def _built(plan: ModulePlan) -> ModuleResult:
    out = plan.job.target
    require_replaceable(plan.conflict, plan.job.force)
    require_writable(out.parent)
    assert isinstance(plan, DocumentPlan | RewardPlan)
    data, checkpoints = _trained_on_documents(plan) if isinstance(plan, DocumentPlan) else _trained_by_reward(plan)
    result = plan.result(decode_artifact(data, out), "unwritten")
    if (
        isinstance(plan, DocumentPlan)
        and plan.chooses_variant
        and not plan.builds_selector
        and plan.failed_gate(result)
    ):
        plan.progress(Note("slots did not pass on held-out questions, so a selector is tried"))
        plan.builds_selector = True
        try:
            data, more = _trained_on_documents(plan)
        except InputError as error:  # a selector needs answers that stand in their passages
            plan.progress(Note(f"no selector could be trained: {error}"))
        else:
            result, checkpoints = plan.result(decode_artifact(data, out), "unwritten"), checkpoints + more
    if plan.failed_gate(result):
        return result
    write_file(out, data)
    for key in checkpoints:
        Cache(CHECKPOINTS).remove(key)
    return replace(result, status="built")


def _trained_on_documents(plan: DocumentPlan) -> Trained:
    models = plan.job.models
    if plan.current and not (models.model or plan.earlier):
        models = replace(models, model=plan.current.artifact.location("model"))
    with Runtime(models, plan.progress, training=True) as runtime:
        retriever = Retriever(plan.store, runtime)
        if plan.earlier:
            runtime.add_needs_of(plan.earlier.artifact)
        runtime.files("encoder")
        runtime.files("model")
        from agentmem_compilers.memorilla.produce import produce

        return produce(plan, retriever)


def _trained_by_reward(plan: RewardPlan) -> Trained:
    with Runtime(plan.job.models, plan.progress, training=True) as runtime:
        if plan.current and not plan.job.force:
            runtime.add_needs_of(plan.current.artifact)
        for role in ROLES:
            runtime.files(role)
        from agentmem_compilers.memorilla.reward.fit import produce_by_reward

        return produce_by_reward(plan, runtime)
