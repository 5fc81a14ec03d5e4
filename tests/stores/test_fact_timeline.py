import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from agentmem_stores.collection.records import Space, View
from agentmem_stores.facts.forgetting import forget_facts
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import Arrival, create_store, open_writer
from agentmem_stores.facts.records import Claim
from agentmem_stores.facts.reports import check_facts
from agentmem_stores.facts.timeline import TimelineClaim, arrange
from agentmem_stores.identity import ModelIdentity
from tests.facts import fact

YEARS = st.integers(2001, 2006).map(str)


def holding(timeline, moment):
    return [claim.key for claim in timeline if claim.since <= moment and (claim.until is None or moment < claim.until)]


@given(st.lists(st.tuples(st.sampled_from("abc"), YEARS), min_size=1, max_size=8), YEARS)
def test_the_latest_date_holds_and_arrival_breaks_ties(claims, moment):
    timeline = arrange([TimelineClaim(key, frozenset(value), date, "2020") for key, (value, date) in enumerate(claims)])
    begun = sorted((date, key, value) for key, (value, date) in enumerate(claims) if date <= moment)
    assert {claims[key][0] for key in holding(timeline, moment)} == {value for *_, value in begun[-1:]}


def test_a_fact_with_no_date_holds_from_its_arrival():
    dates = [(None, "2019"), ("2010", "2020"), ("2030", "2020"), (None, "2021")]
    timeline = arrange([TimelineClaim(key, frozenset([str(key)]), *times) for key, times in enumerate(dates)])
    assert [holding(timeline, moment) for moment in ("2005", "2020", "2022", "2031")] == [[0], [1], [3], [2]]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("xy"), st.sampled_from("ab"), YEARS), min_size=2, max_size=7), st.data())
def test_the_layer_depends_on_the_ledger_alone(tmp_path_factory, claims, data):
    """Adding facts one by one and then forgetting one gives the same layer as adding the others at once."""
    arrivals = [
        Arrival(fact(f"{topic} {value}", id=str(key), valid_from=date), "", "", [Claim(topic, (value,))])
        for key, (topic, value, date) in enumerate(claims)
    ]
    gone, layers = data.draw(st.sampled_from(arrivals)), []
    for batches in ([[arrival] for arrival in arrivals], [[arrival for arrival in arrivals if arrival is not gone]]):
        create_store(path := tmp_path_factory.mktemp("facts"), Space(ModelIdentity("e", "e"), "e", 4, "", ""))
        for batch in batches:
            with open_writer(path) as writer:
                writer.add(batch, np.ones((len(batch), 4)))
        if not layers:
            forget_facts(path, [gone.fact.id])
        assert not check_facts(path, {})[1]
        with FactStore(path) as store:
            layers.append([record.id for record in store.records()])
            assert layers[-1] == sorted(entry.id for entry in store.entries_of(store.visible(View(), "2020")).values())
    assert layers[0] == layers[1]
