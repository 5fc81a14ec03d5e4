"""A store that takes its episodes one by one ends as one that is mined whole."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from agentmem_compilers.guidelines.build import plan_extraction
from agentmem_compilers.guidelines.job import ExtractGuidelines
from agentmem_compilers.guidelines.mining import mine
from agentmem_compilers.jobs.build import BuildContext
from agentmem_compilers.progress import silent
from agentmem_stores.guidelines.playbook import open_playbook
from tests import logs

CALLS = st.tuples(
    st.sampled_from(["ship", "pay", "get_order"]),
    st.sampled_from([{"order": "A1"}, {"order": "B2"}, {"order": "paid"}, {"id": "A1"}]),
    st.sampled_from(["ok", "ok", logs.UNPAID, "Error: not found"]),
)
EPISODES = st.builds(
    lambda task, steps, success: logs.chat(
        f"Do job {task}.", *steps, **({} if success is None else {"success": success})
    ),
    st.sampled_from("abc"),
    st.lists(CALLS, min_size=1, max_size=4),
    st.sampled_from([None, 0, 1]),
)


def save(store, episode, **fields):
    job = ExtractGuidelines("-", out=store, no_model=True, **fields)
    return plan_extraction(job, BuildContext(silent), json.dumps(episode).encode()).update_store()


@settings(max_examples=40)
@given(st.lists(EPISODES, min_size=2, max_size=10), st.lists(st.integers(0, 9), max_size=2))
def test_one_by_one_gives_the_guidelines_of_mining_anew(tmp_path_factory, episodes, grown):
    beginnings = [{"messages": episodes[number % len(episodes)]["messages"][:4]} for number in grown]
    store = tmp_path_factory.mktemp("grown") / "rules"
    for episode in [logs.shipping(7), *beginnings, *episodes]:
        save(store, episode)
    one_by_one = open_playbook(store).guidelines
    assert save(store, episodes[0], force=True).added == 0
    assert one_by_one == open_playbook(store).guidelines != []


def test_saving_an_episode_reads_no_other(tmp_path, monkeypatch):
    for order in range(5):
        save(tmp_path / "rules", logs.shipping(order))
    read, read_run = [], mine.read_run
    monkeypatch.setattr(mine, "read_run", lambda store, id: read.append(id) or read_run(store, id))
    assert save(tmp_path / "rules", logs.shipping(5)).new_episodes == len(read) == 1
    (guideline,) = open_playbook(tmp_path / "rules").guidelines
    assert (guideline.text, guideline.support) == (logs.PAY_FIRST, 6)
