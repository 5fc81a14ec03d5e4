"""The collection alone, with vectors made from a text's hash."""

import multiprocessing
import sqlite3
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentmem_stores.collection import index as indexes
from agentmem_stores.collection import writing
from agentmem_stores.collection.checking import check_collection
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Chunk, Record, Space, View
from agentmem_stores.collection.writing import CollectionWriter, forget, write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity
from tests.samples import holders

SPACE = Space(ModelIdentity("encoder", "f"), "encoder", 16, "", "")
EVERYTHING = View(all_scopes=True)


def vector(text):
    values = np.random.RandomState(zlib.crc32(text.encode())).standard_normal(SPACE.width).astype(np.float32)
    return values / np.linalg.norm(values)


def put(path, texts, scope="", **metadata):
    """Store `texts`, which maps ids to texts, and create the collection if needed."""
    path.mkdir(exist_ok=True)
    is_new = not any(path.iterdir())
    with CollectionWriter.create(path, "document-store", SPACE, {}) if is_new else CollectionWriter(path) as writer:
        chunks = {id: Chunk(text, "", 1, content_hash(text)) for id, text in texts.items()}
        known = writer.known_vectors([chunk.hash for chunk in chunks.values()])
        if new := {chunk.hash: vector(chunk.text) for chunk in chunks.values() if chunk.hash not in known}:
            writer.add_vectors(list(new), np.stack(list(new.values())))
        writer.commit((Record(id, chunk.hash, "", scope, metadata), [chunk]) for id, chunk in chunks.items())


def found(path, text, count=3, view=EVERYTHING, **options):
    with Collection(path) as store:
        return [hit.passage.id for hit in store.search([text], vector(text)[None], count, view, **options)[0]]


IDS, TEXTS = st.sampled_from("abcde"), st.sampled_from(["red fox", "blue fox", "red hen", "東京の狐", "ﬁsh"])
CHANGES = st.tuples(st.dictionaries(IDS, TEXTS, min_size=1), st.sampled_from(["", "x", "y"])) | IDS


@settings(max_examples=25)
@given(st.lists(CHANGES, max_size=7))
def test_any_history_ends_as_a_plain_dictionary_would(changes):
    with tempfile.TemporaryDirectory() as folder:
        put(path := Path(folder), {})
        expected = {}
        with Collection(path) as store:  # open throughout, so that its index must follow
            for change in changes:
                if isinstance(change, tuple):
                    put(path, *change)
                    expected |= {id: (text, change[1]) for id, text in change[0].items()}
                elif expected.pop(change, None):
                    forget(path, [change])
                for view in (View(), View("x")):
                    seen = {id: text for id, (text, scope) in expected.items() if scope in ("", view.scope)}
                    nearest = sorted(seen, key=lambda id: (-vector(seen[id]) @ vector("red"), id))[:3]
                    assert [p.id for p in store.nearest(vector("red")[None], 3, view)[0]] == nearest
                    hits = store.search(["red"], vector("red")[None], 9, view, word_weight=1)[0]
                    assert {hit.passage.id: hit.passage.text for hit in hits} == seen
                    assert {hit.passage.id for hit in hits if hit.score} == {id for id in seen if "red" in seen[id]}
            assert check_collection(store)[1:] == ([], [])
        with closing(sqlite3.connect(path / "store.sqlite")) as connection:
            connection.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")


def test_a_removed_vector_takes_no_place_and_shifts_no_id(tmp_path):
    put(tmp_path / "s", {id: f"rule {id}" for id in "ABC"})
    forget(tmp_path / "s", ["A"])
    put(tmp_path / "s", {"D": "rule D"})
    ids = found(tmp_path / "s", "rule D", word_weight=0)
    assert (ids[0], sorted(ids)) == ("D", ["B", "C", "D"])


def test_forgetting_leaves_no_text_word_field_or_vector_on_disk(tmp_path):
    store, secret = tmp_path / "s", "Quizzically the vault opens with 4417xq"
    put(store, {f"n{i}": f"note number {i} " * 40 for i in range(300)})
    put(store, {"privatekey": "An earlier wording, zyzzyva", "second": "another"}, "acmecorp")
    put(store, {"privatekey": secret, "second": "another"}, "acmecorp", owner="wombatson")
    put(store, {f"m{i}": f"later note {i}" for i in range(300)})
    with Collection(store) as collection:
        collection.cache.put("reply", secret.encode())
    words = [text.encode() for text in (secret, "4417xq", "privatekey", "acmecorp", "wombatson")]
    traces = [*words, vector(secret).tobytes(), vector("An earlier wording, zyzzyva").tobytes()]
    assert all(holders(tmp_path, trace) for trace in traces)
    assert forget(store, scope="acmecorp") == ["privatekey", "second"]
    assert [trace for trace in [*traces, b"zyzzyva", b"quizzic"] if holders(tmp_path, trace)] == []
    assert found(store, "later note 7", 1) == ["m7"]


def test_an_erasure_that_was_cut_short_is_reported_and_finished(tmp_path, monkeypatch):
    put(store := tmp_path / "s", {"a": "secret", "b": "public"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CollectionWriter, "_finish_erasing", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        forget(store, ["a"])
    with Collection(store) as collection:
        assert "cut short" in check_collection(collection)[2][-1]
    with pytest.raises(InputError, match="no record 'a'"):
        forget(store, ["a"])
    assert (holders(store, vector("secret").tobytes()), found(store, "secret")) == ([], ["b"])


def test_forgetting_is_all_or_nothing_and_stays_in_its_scope(tmp_path):
    put(store := tmp_path / "s", {"a": "one"}, "x")
    put(store, {"b": "one"}, "y")
    for ids, scope in ((["a", "typo"], None), (["b"], "x"), ([], "z"), ([], None), ([], "")):
        with pytest.raises(InputError):
            forget(store, ids, scope)
    forget(store, ["a"])
    assert found(store, "one") == ["b"]  # the two shared a vector


def test_filters_apply_before_ranking(tmp_path):
    put(store := tmp_path / "s", {f"n{i}": f"invoice {i}" for i in range(200)}, "x", year=2025)
    put(store, {"far": "nothing alike"}, "x", **{"Year": 2026.0, "tags": ["Paid", "EU"]})
    put(store, {"other": "invoice"}, "y", year=2026)
    for where in ((("year", "2026"),), ((" TAGS", "paid"), ("tags", "eu"))):
        assert found(store, "invoice", view=View("x", where=where)) == ["far"]
    assert found(store, "invoice", view=View()) == found(store, "invoice", view=View("x' OR '1'='1")) == []


@given(st.text(st.sampled_from("\"'*^:()-+{}, \0é東ANDORNEAT1") | st.characters(codec="utf-8"), max_size=20))
def test_nothing_in_a_query_is_syntax(shared_store, query):
    assert len(found(shared_store, query, 2)) == 2


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    texts = ["Order AB-12 shipped", "Order AB-13 and CD-12", "山田太郎は東京に住む", "Le café est fermé", "The ofﬁce"]
    put(path := tmp_path_factory.mktemp("store"), {str(id): text for id, text in enumerate(texts)})
    return path


@pytest.mark.parametrize(("query", "id"), [("ab-12", 0), ("shipping", 0), ("東京?", 2), ("CAFE", 3), ("office", 4)])
def test_words_match_across_spellings(shared_store, query, id):
    assert found(shared_store, query, 1, word_weight=1) == [str(id)]


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "gone", "foreign"])
def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    put(store := tmp_path / "s", {id: f"rule {id}" for id in "ABC"})
    put(tmp_path / "other", {id: f"other {id}" for id in "CBA"})
    good = (index := store / "index.faiss").read_bytes()
    damaged = {"cut": good[: len(good) // 2], "flipped": good[:120] + b"\x7f" * 8 + good[128:], "empty": b""}
    index.write_bytes(damaged.get(damage, (tmp_path / "other/index.faiss").read_bytes()))
    if damage == "gone":
        index.unlink()
    assert found(store, "rule B", word_weight=0)[0] == "B"
    assert index.read_bytes() == good


@pytest.mark.parametrize("name", ["store.sqlite", "vectors/*"])
def test_a_store_cut_in_half_is_refused(tmp_path, name):
    put(store := tmp_path / "s", {f"n{i}": f"rule {i}" for i in range(50)})
    (store / "index.faiss").unlink()
    (path,) = store.glob(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ArtifactError, match="damaged"):
        found(store, "rule 7")


def test_a_small_addition_rewrites_no_vectors(tmp_path):
    put(store := tmp_path / "s", {f"n{i}": f"rule {i}" for i in range(100)})

    def files():
        return {(path, path.stat().st_mtime_ns) for path in [*store.glob("vectors/*"), store / "index.faiss"]}

    before = files()
    put(store, {"new": "new rule"})
    assert (len(files() - before), before - files()) == (1, set())
    assert found(store, "new rule", 1, word_weight=0) == ["new"]


def test_many_small_additions_do_not_pile_up_files(tmp_path):
    for number in range(40):
        put(tmp_path / "s", {str(number): f"rule {number}"})
    assert len(list(tmp_path.glob("s/vectors/*"))) < 33
    assert [found(tmp_path / "s", f"rule {n}", 1, word_weight=0) for n in (0, 39)] == [["0"], ["39"]]


def test_a_failed_commit_changes_nothing(tmp_path, monkeypatch):
    put(store := tmp_path / "s", {"a": "old"})
    monkeypatch.setattr(writing, "spaced", lambda text: 1 / ("last" not in text) and None)
    with pytest.raises(ZeroDivisionError):
        put(store, {"a": "new", "b": "last"})
    with Collection(store) as collection:
        assert [p.text for p in collection.nearest(vector("new")[None], 5, EVERYTHING)[0]] == ["old"]


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A store that has just passed the size from which its index is approximate."""
    monkeypatch.setattr(indexes, "APPROXIMATE_FROM", 2000)
    put(store := tmp_path / "s", {f"n{i}": f"rule {i}" for i in range(1990)})
    assert not cells_in(store)
    put(store, {f"m{i}": f"more {i}" for i in range(10)})
    return store


def cells_in(path):
    with Collection(path) as store:
        inverted = indexes.cells_of(store.index()._index)
        return inverted and (inverted.nprobe, inverted.nlist)


def nearest_ids(path, queries, count=10, view=EVERYTHING, exact=False):
    with Collection(path) as store:
        store.exact = exact
        return [{passage.id for passage in row} for row in store.nearest(queries, count, view)]


def test_a_large_store_opens_as_many_cells_as_its_recall_needs(large):
    queries = np.stack([vector(f"query {i}") for i in range(200)])
    with Collection(large) as store:
        passages = store.passages(store.keys(EVERYTHING))
    best = np.argsort(-queries @ np.stack([vector(passage.text) for passage in passages]).T)[:, :10]
    truth = [{passages[place].id for place in row} for row in best]
    assert nearest_ids(large, queries, exact=True) == truth
    recall = np.mean([len(ours & true) / 10 for ours, true in zip(nearest_ids(large, queries), truth, strict=True)])
    opened, total = cells_in(large)
    assert 0.95 <= recall < 1 and 1 < opened < total
    assert len(nearest_ids(large, queries[:1], 1990)[0]) == 1990


def test_an_approximate_index_follows_changes_and_filters_exactly(large):
    opposite = -vector("private")[None]
    put(large, {"mine": "private"}, "acme", kind="note")
    put(large, {"n7": "replaced"})
    assert nearest_ids(large, opposite, view=View("acme", where=(("kind", "note"),))) == [{"mine"}]
    assert (found(large, "replaced", 1, word_weight=0), found(large, "rule 8", 1, word_weight=0)) == (["n7"], ["n8"])
    assert found(large, "rule 7", 1, word_weight=0) != ["n7"]
    forget(large, ["mine"])
    assert cells_in(large) and not holders(large, vector("private").tobytes())


def test_an_index_with_whole_vectors_in_its_cells_is_still_used(large, monkeypatch):
    with Collection(large) as store, monkeypatch.context() as patch:
        earlier = faiss.index_factory(SPACE.width, "IDMap2,IVF48,Flat", faiss.METRIC_INNER_PRODUCT)
        earlier.train(vectors := store.vectors(passages := store.passages(store.keys(EVERYTHING))))
        indexes.cells_of(earlier).make_direct_map()
        earlier.add_with_ids(vectors, np.array([passage.vector for passage in passages]))
        patch.setattr(store.index(), "_index", earlier)
        store.index().save(store.database)
    put(large, {"n7": "replaced", "mine": "private"}, "acme")
    assert cells_in(large) == (1, 48)
    assert found(large, "rule 8", 1, word_weight=0) == ["n8"] and found(large, "rule 7", 1, word_weight=0) != ["n7"]
    assert nearest_ids(large, vector("private")[None], 1, View()) != [{"mine"}]
    assert nearest_ids(large, vector("private")[None], 1, View("acme")) == [{"mine"}]


def test_near_copies_widen_the_shortlist_until_they_are_told_apart(monkeypatch):
    monkeypatch.setattr(indexes, "APPROXIMATE_FROM", 2000)
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(3, 15))[np.arange(3000) % 3] + 0.02 * rng.normal(size=(3000, 15))).astype("f")
    faiss.normalize_L2(vectors)
    index = indexes.approximate_index(lambda: [(np.arange(3000), vectors)], 3000, 15)
    tenth = np.sort(vectors[:100] @ vectors.T)[:, -10:-9]
    assert (index.search(vectors[:100], 10)[0] >= tenth - 1e-5).mean() > 0.95


@pytest.mark.parametrize("view", [EVERYTHING, View(), View("acme", where=(("kind", "note"),))])
def test_a_large_store_scores_words_as_sqlite_does(large, view):
    texts = [
        "zebra more",
        "zebras ruled pens",
        "rule " * 200,
        "AB-12 café",
        "東京の狐",
        "서울에서 만나요",
        "...",
        "ﬁsh 7",
    ]
    put(large, {f"t{number}": text for number, text in enumerate(texts)})
    put(large, {f"a{number}": f"{text} zebra" for number, text in enumerate(texts)}, "acme", kind="note")

    def by_words(text, exact):
        store.exact = exact
        hits = store.search([text], vector("")[None], 60, view, 1)[0]
        return {hit.passage.id: hit.score for hit in hits if hit.score}

    with Collection(large) as store:
        for query in ("rule more zebra unheard", "rule", "more 7", "ab-12 cafe", "東京", "서울", "fish", "zebra ?"):
            assert by_words(query, False) == pytest.approx(by_words(query, True), rel=1e-5) != {}
        assert by_words("unheard", False) == by_words("?", False) == {}
        put(large, {"new": "unheard"}, kind="note")
        assert [*by_words("unheard", False)] == ["new"]


def test_cells_are_sorted_by_writers_alone_and_again_when_outgrown(large):
    (large / "index.faiss").unlink()
    assert found(large, "rule 8", 1) == ["n8"] and not cells_in(large)
    put(large, {"one": "one more"})
    first = cells_in(large)
    put(large, {f"a{i}": f"added {i}" for i in range(2000)})
    assert cells_in(large) == first
    put(large, {f"b{i}": f"beyond {i}" for i in range(5000)})
    assert cells_in(large)[1] > 2 * first[1]


def write_pairs(path, writer):
    """Each commit adds two records, and every third pair is then erased."""
    for number in range(9):
        ids = [f"{writer}-{number}-{half}" for half in "ab"]
        with write_lock(path):
            put(path, {id: f"note {id}" for id in ids})
        if number % 3 == 0:
            forget(path, ids)


def read_until_done(path, done):
    """Check that both records of each pair are there and are found by their vectors. Return the sizes seen."""
    sizes = set()
    with Collection(path) as store:
        while not sizes or not done.exists():
            with store.reading():
                ids = [record.id for record in store.records()]
                queries = np.stack([vector(f"note {id}") for id in ["none", *ids]])
                assert [hits[0].id for hits in store.nearest(queries, 1, EVERYTHING)[1:]] == ids
            assert [id[:-1] for id in ids[::2]] == [id[:-1] for id in ids[1::2]]
            sizes.add(len(ids))
    return sizes


def test_four_writers_and_four_readers_at_once_lose_nothing(tmp_path):
    put(path := tmp_path / "s", {})
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # one import of the libraries serves all eight
    with ProcessPoolExecutor(8, context) as pool:
        readers = [pool.submit(read_until_done, path, tmp_path / "done") for _ in range(4)]
        try:
            list(pool.map(write_pairs, [path] * 4, "wxyz"))
        finally:
            (tmp_path / "done").touch()
        assert len(set.union(*(reader.result() for reader in readers))) > 1
    with Collection(path) as store:
        kept = [f"{writer}-{number}-{half}" for writer in "wxyz" for number in range(9) if number % 3 for half in "ab"]
        assert [record.id for record in store.records()] == kept


def test_a_search_that_fails_on_the_gpu_is_made_on_the_cpu(tmp_path):
    class FullCard:
        def search(self, *_):
            raise RuntimeError("out of memory")

    put(tmp_path / "s", {str(number): f"rule {number}" for number in range(10)})
    with Collection(tmp_path / "s") as store:
        expected = store.nearest(queries := vector("rule 7")[None], 3, View())
        store.index()._on_gpu = FullCard(), None, None
        assert store.nearest(queries, 3, View()) == expected and store.index()._on_gpu is None
