"""One pass over a store's episodes, which holds only one task's calls at a time."""

from collections.abc import Collection

from agentmem_compilers.guidelines.mining.calls import calls_of
from agentmem_compilers.guidelines.mining.errors import ErrorMiner
from agentmem_compilers.guidelines.mining.repeats import RepeatMiner
from agentmem_compilers.guidelines.mining.trials import TrialMiner
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import Finding
from agentmem_stores.guidelines.rows import read_run
from agentmem_stores.sources.trajectories.episode import INFRASTRUCTURE


def mine(store: GuidelineStore, counted: Collection[str]) -> list[Finding]:
    miners = (ErrorMiner(), TrialMiner(), RepeatMiner())
    for id in store.column("SELECT id FROM episodes WHERE is_mined AND outcome != ? ORDER BY task, id", INFRASTRUCTURE):
        if id in counted:
            calls = calls_of(run := read_run(store, id))
            for miner in miners:
                miner.add(run, calls)
    return [finding for miner in miners for finding in miner.findings()]
