"""Every import that the docs and examples of a release show, and the types that those names take and return."""

from importlib import import_module

import pytest

RELEASED = {
    "agentmem": "Memory attach",
    "agentmem_compilers.agent.agent": "Agent Answer",
    "agentmem_compilers.agent.batching": "Batcher",
    "agentmem_compilers.agent.live": "open_live",
    "agentmem_compilers.agent.setup": "AgentSettings open_agent",
    "agentmem_compilers.guidelines.build": "extract_guidelines",
    "agentmem_compilers.guidelines.delivery.deliverer": "deliver",
    "agentmem_compilers.guidelines.delivery.selection": "Delivered",
    "agentmem_compilers.guidelines.result": "ExtractResult",
    "agentmem_compilers.guidelines.settings": "CallSettings Delivery ExtractSettings",
    "agentmem_compilers.lifecycle.consolidate": "consolidate",
    "agentmem_compilers.lifecycle.route": "RouteResult migrate route_facts",
    "agentmem_compilers.lifecycle.settings": "ConsolidateSettings RecallSettings RouteSettings Routing",
    "agentmem_compilers.memorilla.build": "ModuleResult build_module",
    "agentmem_compilers.memorilla.reward.build": "open_policy",
    "agentmem_compilers.memorilla.reward.environment": "Turn",
    "agentmem_compilers.memorilla.reward.policy": "Move Situation",
    "agentmem_compilers.memorilla.settings": "DocumentSettings ModuleSettings",
    "agentmem_compilers.memorilla.store.build": "EncodeResult encode_documents",
    "agentmem_compilers.memorilla.store.settings": "EncodeSettings",
    "agentmem_compilers.models.memory": "Contribution Memory Request shrinkable",
    "agentmem_compilers.models.processes": "run_launched",
    "agentmem_compilers.models.retriever": "open_retriever",
    "agentmem_compilers.models.runtime": "Runtime",
    "agentmem_compilers.models.settings": "ModelSettings",
    "agentmem_compilers.models.writer": "Decoding Reply Writer",
    "agentmem_compilers.progress": "Note Step",
    "agentmem_compilers.romem.build": "RomemResult train_romem",
    "agentmem_compilers.romem.evaluation": "evaluate_romem",
    "agentmem_compilers.romem.memory": "open_memory",
    "agentmem_compilers.romem.settings": "PoolSettings Recipe RomemSettings",
    "agentmem_compilers.skill.build": "BuildResult SkillResult compile_skills",
    "agentmem_compilers.skill.settings": "CompileSettings",
    "agentmem_compilers.team.settings": "TeamSettings",
    "agentmem_compilers.workflows.calibrate": "CalibrateSettings Calibration calibrate",
    "agentmem_compilers.workflows.evaluate": "Evaluation evaluate",
    "agentmem_compilers.workflows.evolve": "EvolveResult EvolveSettings evolve",
    "agentmem_compilers.workflows.generators": "GeneratorSettings",
    "agentmem_compilers.workflows.merge": "merge_stores",
    "agentmem_compilers.workflows.mining.mine": "MineResult mine_skills",
    "agentmem_compilers.workflows.mining.settings": "MineSettings",
    "agentmem_compilers.workflows.toolbox": "open_toolbox",
    "agentmem_stores.artifact": "FORMATS",
    "agentmem_stores.bank": "Entry",
    "agentmem_stores.collection.records": "View",
    "agentmem_stores.collection.writing": "forget",
    "agentmem_stores.errors": "AgentmemError ArtifactError GateError InputError ModelError PartialError",
    "agentmem_stores.facts.forgetting": "forget_facts",
    "agentmem_stores.facts.rounds": "rollback",
    "agentmem_stores.sources.messages": "Message",
    "agentmem_stores.sources.questions": "QUESTION Question",
    "agentmem_stores.sources.records": "Records read_records",
    "agentmem_stores.sources.trajectories.episode": "Episode Step",
}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_name_keeps_its_import_path(module):
    assert [name for name in RELEASED[module].split() if not hasattr(import_module(module), name)] == []
