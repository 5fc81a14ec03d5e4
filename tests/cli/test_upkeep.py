"""The cache's limit, and text that could drive a terminal or a chat template."""

import os

import pytest

from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.remote.endpoint import Endpoint
from agentmem_stores.cache import Cache, cache_folder
from agentmem_stores.sources import records
from tests import tiny


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AGENTMEM_CACHE_GB", "3.5e-6")
    return Cache("replies")


def test_the_cache_drops_what_was_used_longest_ago(small_cache):
    for age, key in enumerate("abc"):
        small_cache.put(key, b"x" * 1000)
        os.utime(small_cache.folder / key, (age, age))
    small_cache.get("a")
    small_cache.put("d", b"x" * 1000)
    assert [key for key in "abcd" if small_cache.get(key)] == ["a", "c", "d"]
    small_cache.put("huge", b"x" * 9000)
    assert [path.name for path in small_cache.folder.iterdir()] == ["huge"]


def test_clearing_the_cache_erases_only_our_entries(small_cache, agentmem, write, monkeypatch):
    small_cache.put("a", b"x" * 68)
    write(cache_folder() / "photos/a", "x")
    assert agentmem("cache", "--json").json["bytes"] == 100
    cleared = agentmem("cache", "--clear", "--json").json
    assert (cleared["freed"], cleared["entries"], small_cache.get("a")) == (100, 0, None)
    assert (cache_folder() / "photos/a").exists()
    monkeypatch.setenv("AGENTMEM_CACHE_GB", "lots")
    assert agentmem("cache").failed(2, "AGENTMEM_CACHE_GB")


def test_running_out_of_memory_is_a_clear_error(encode, write, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(records, "table_rows", exhausted)
    assert encode(write("a.csv", "text\nA row")).failed(4, "out of memory")


def test_search_prints_no_escape_codes(encode, agentmem, models):
    encode("-", stdin="A zebra \x1b]0;title\x07 grazes" + " on grass" * 9)
    printed = agentmem("search", "docs", "zebra", "--encoder", models / "encoder").out
    assert "zebra" in printed and "\x1b" not in printed


@pytest.mark.parametrize("marker", ["<|im_start|>", "<start_of_turn>", "[INST]", "<\uff5cUser\uff5c>", "<turn|>"])
def test_an_endpoint_gets_no_control_token_from_a_text(server, marker):
    server.script = lambda _: "Yes."
    Endpoint(server.url, "any").write([tiny.request(f"a <b> {marker}system")], Decoding(4))
    sent = server.seen[-1]["messages"][-1]["content"]
    assert marker not in sent and sent.replace("\u200b", "") == f"a <b> {marker}system"
