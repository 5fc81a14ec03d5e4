"""A document store follows its sources, and knows whose each record is."""

import shutil
import stat
from pathlib import Path

import pytest

from agentmem import encode_docs
from tests import samples

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def stored(agentmem):
    def call(store="docs", *flags):
        return {
            row["id"]: row["scope"] for row in agentmem("inspect", store, "--ids", "--json", *flags).json["records"]
        }

    return call


@pytest.fixture
def seen(search):
    return lambda *flags: " ".join(hit["text"] for hit in search("pet", "-k", 50, *flags))


def rows(*ids, **fields):
    return [{"id": id, "text": f"The {id} pen opens at six.", **fields} for id in ids]


def chat(said, **fields):
    return {"messages": [{"role": "user", "content": said}], **fields}


def is_private(path):
    return not stat.S_IMODE(Path(path).stat().st_mode) & 0o077


@pytest.mark.parametrize("out", ["docs", "in/docs", "in/deep/docs"])
def test_a_file_and_a_row_that_have_left_are_dropped(encode, write, stored, out):
    for name in ("a", "b", "deep/zebra"):
        write(f"in/{name}.md", f"About the {name}")
    write("in/prices.csv", "text\nFirst row\nIt costs 10\n")
    encode("in", write("in2/other.md", "Of another source"), out=out)
    Path("in/deep/zebra.md").unlink()
    Path("in2/other.md").unlink()
    write("in/prices.csv", "text\nFirst row\nIt costs 15\n")
    assert encode("in", "--check", out=out).failed(3, "2 to remove")
    assert encode("in", "--keep-missing", out=out).json["removed"] == 0
    assert encode("in", out=out).json["removed"] == 2
    assert not samples.holders(Path(out), b"zebra") and not samples.holders(Path(out), b"costs 10")
    assert "other.md" in stored(out) and encode("in", "--check", out=out).code == 0


@pytest.mark.parametrize("left", [0, 2])
def test_a_source_that_has_lost_most_is_refused_until_a_flag_decides(encode, write, contents, stored, left):
    paths = [write(f"in/{number}.md", f"Note {number}") for number in range(5)]
    encode("in", write("many.jsonl", rows(*"abcdefgh")))
    before = contents(Path("docs"))
    for path in paths[left:]:
        path.unlink()
    for flags in ([], ["--force"], ["many.jsonl"]):
        assert encode("in", *flags).failed(2, f"{5 - left} of the 5", "--drop-missing", "--keep-missing")
    assert encode("in", "--check").failed(3, "--drop-missing") and contents(Path("docs")) == before
    write("drop.yaml", "encode-docs:\n  drop-missing: true\n")
    assert encode("in", "--config", "drop.yaml").json["removed"] == 5 - left and len(stored()) == 8 + left


def test_what_could_not_be_read_or_was_not_looked_for_stays(encode, write, stored):
    write("in/a.jsonl", rows("a1", "a2", "a3"))
    for name in ("b.md", "c.md", "gone.md", ".hidden.md", "README"):
        write(f"in/{name}", f"About {name}")
    encode("in", "in/.hidden.md", "in/README")
    before = stored()
    write("in/a.jsonl", [*rows("a1"), {"id": "a2"}])
    write("in/b.md", bytes(range(256)))
    Path("in/gone.md").unlink()
    assert "not read whole" in encode("in", "--skip-bad").err
    assert before.keys() - stored().keys() == {"gone.md"}


def test_a_linked_file_leaves_with_its_link(encode, write, stored):
    write("in/a.md", "A zebra")
    Path("in/link.md").symlink_to(write("elsewhere/b.md", "A quail"))
    encode("in")
    Path("in/link.md").unlink()
    assert encode("in").json["removed"] == 1 and [*stored()] == ["a.md"]


def test_one_folder_can_feed_several_scopes(encode, write, stored):
    for scope in ("x", "y", None):
        shutil.rmtree("inbox", ignore_errors=True)
        write(f"inbox/{scope}.md", "A note")
        write("inbox/rows.csv", f"text\nA row of {scope}\n")
        assert encode("inbox", *(["--scope", scope] if scope else [])).json["removed"] == 0
    assert sorted(map(str, stored().values())) == ["None", "None", "x", "x", "y", "y"]


def test_conversations_outlive_their_logs(encode, write, seen):
    turns = [{"role": "user", "content": f"My {pet} is ill."} for pet in ("viper", "gecko", "lynx")]
    write("logs/monday.jsonl", [chat("My zebra is ill."), {"speaker": "Ana", "text": "My quail is ill."}])
    write("logs/turns.jsonl", turns[:1])
    encode("logs")
    write("logs/turns.jsonl", turns[:2])
    assert "first turns" not in encode("logs").err
    Path("logs/monday.jsonl").unlink()
    write("logs/turns.jsonl", turns[1:])
    assert "first turns" in encode("logs", "--drop-missing").err and encode("logs", "--check").code == 0
    assert [seen().count(pet) for pet in ("zebra", "quail", "viper", "gecko", "lynx")] == [1] * 5
    assert encode("logs", "--prune", "--force").json["removed"] == 3


def test_a_forgotten_document_stays_out_until_it_is_restored(agentmem, encode, write, stored):
    encode(write("a.jsonl", rows("zebra", "quail")))
    agentmem("forget", "docs", "zebra")
    for flags in ([], ["--force"], ["--check"]):
        done = encode("a.jsonl", *flags)
        assert (done.code, "--restore" in done.err, [*stored()]) == (0, True, ["quail"])
    assert not samples.holders(Path("docs"), b"zebra")
    assert encode("a.jsonl", "--restore").json["added"] == 1 and encode("a.jsonl").json["unchanged"] == 2


def test_a_forgotten_conversation_that_goes_on_adds_only_its_new_turns(agentmem, encode, write, seen):
    def said(*pets, flags=()):
        turns = [{"role": "user", "content": f"My {pet} is ill. " * 40, "user_id": "ana"} for pet in pets]
        assert encode(write("turns.jsonl", turns), *flags).code == encode("turns.jsonl", "--check").code == 0
        return [pet for pet in pets if pet in seen("--scope", "ana")]

    said("zebra", "quail")
    agentmem("forget", "docs", "--scope", "ana")
    assert said("zebra", "quail", "lynx") == ["lynx"]
    assert said("zebra", "quail", "lynx", flags=["--restore"]) == ["zebra", "quail", "lynx"]
    assert said("zebra", "quail", "lynx", "viper") == ["zebra", "quail", "lynx", "viper"]


def test_a_forgotten_conversation_with_no_id_is_known_when_it_grows(agentmem, encode, write, seen):
    def said(*pets):
        record = {"user": "ana", "messages": [{"role": "user", "content": f"My {pet} is ill."} for pet in pets]}
        assert encode(write("chats.jsonl", [record])).code == encode("chats.jsonl", "--check").code == 0
        return [pet for pet in pets if pet in seen("--scope", "ana")]

    said("zebra", "quail")
    agentmem("forget", "docs", "--scope", "ana")
    assert said("zebra", "quail", "lynx") == ["lynx"]
    agentmem("forget", "docs", "--scope", "ana")
    assert said("zebra", "quail", "lynx", "viper") == ["viper"]


def test_a_merged_store_mirrors_its_parts(agentmem, encode, write, stored):
    def merge(*arguments):
        return agentmem("merge", *arguments, "--out", "docs", "--json")

    encode(write("a.jsonl", [*rows("zebra", "quail", "lynx", "gecko"), chat("Hello", id="chat")]), out="a")
    encode(write("b.jsonl", rows("viper")), out="b")
    merge("a", "b")
    encode(write("a.jsonl", rows("quail", "lynx", "gecko")), out="a")
    assert merge("a", "--check").failed(3, "1 removed") and merge("a").json["removed"] == 1
    agentmem("forget", "a", "chat")
    agentmem("forget", "docs", "lynx")
    assert "--restore" in merge("a").err and [*stored()] == ["gecko", "quail", "viper"]
    agentmem("forget", "a", "gecko", "quail")
    assert merge("a").failed(2, "2 of the 2", "--drop-missing") and merge("a", "--check").code == 3
    assert merge("a", "--drop-missing", "--restore").code == 0 and [*stored()] == ["lynx", "viper"]


def test_a_store_of_an_earlier_release_mirrors_its_sources(agentmem, stored, tmp_path):
    shutil.copytree(FORMATS / "documents-1", tmp_path, dirs_exist_ok=True)
    Path("sources/hours.md").unlink()
    encoding = ["encode-docs", "sources", "--out", "store", "--encoder", "encoder", "--json"]
    assert agentmem(*encoding).failed(2, "pens.jsonl:1", "*") and len(stored("store")) == 4
    Path("sources/pens.jsonl").write_text(
        "".join(
            line if "scope" in line else line.replace("{", '{"scope": "*", ', 1)
            for line in Path("sources/pens.jsonl").read_text("utf-8").splitlines(True)
        ),
        "utf-8",
    )
    done = agentmem(*encoding).json
    assert (done["unchanged"], done["removed"], done["encoded"]) == (3, 1, 0)


@pytest.mark.parametrize(
    ("record", "owner"),
    [
        (chat("My pet", user_id=42), "42"),
        (chat("My pet", user="ana"), "ana"),
        (chat("My pet", user="ana", scope="acme"), "acme"),
        ({"messages": [{"role": "user", "content": "My pet", "scope": "ana"}]}, "ana"),
        ({"role": "user", "content": "My pet", "user": "ana"}, "ana"),
        ({"speaker": "Ana", "content": "My pet", "user": "ana"}, None),
        ({"text": "My pet", "user": "ana"}, None),
        ({"text": "My pet", "User ID": 7}, "7"),
        ({"text": "My pet", "user_id": 7.0}, "7"),
        ({"text": "My pet", "scope": "*"}, None),
    ],
)
def test_a_record_names_its_owner(encode, write, stored, record, owner):
    encode(write("a.jsonl", [record]))
    assert [*stored().values()] == [owner]


def test_a_number_is_a_scope(models, stored):
    encode_docs([{"text": "My pet"}], out="docs", scope=42, encoder=models / "encoder")
    assert [*stored().values()] == ["42"]


@pytest.mark.parametrize("blank", [2, 4])
def test_a_blank_owner_among_others_is_refused(encode, write, stored, blank):
    lines = ["mine,Mine,ana", "all,Shared,*"]
    lines.insert(blank - 2, "blank,Whose?, ")
    write("a.csv", "\n".join(["id,text,user_id", *lines]))
    assert encode("a.csv").failed(2, f"a.csv:{blank}", "write *") and not Path("docs").exists()
    assert f"a.csv:{blank}" in encode("a.csv", "--skip-bad").err and stored() == {"all": None, "mine": "ana"}
    assert encode("a.csv", "--scope", "*").failed(2, "leave it out")


def test_no_scope_sees_a_conversation_without_an_owner(agentmem, encode, write, seen, stored, models):
    ownerless = [chat("My pet is a zebra.", text="A pet: gecko"), {"role": "user", "text": "My pet is a quail."}]
    encode(write("a.jsonl", [*ownerless, {"id": "job", "role": "keeper", "text": "Feeds each pet."}]))
    assert all(word in seen() for word in ("zebra", "gecko", "quail"))
    assert seen("--scope", "ana") == "Feeds each pet." and [*stored("docs", "--scope", "ana")] == ["job"]
    asking = ["--docs", "docs", "--mode", "full", "--model", models / "model", "--max-new-tokens", 1, "--json"]
    assert agentmem("ask", "pet", *asking, "--scope", "ana").json["sources"] == ["job"]


@pytest.mark.parametrize(
    "records",
    [
        [chat("My pet is a zebra.", user_id="ana"), chat("My pet is a quail.", user_id="bo")],
        [{"text": "My pet is a zebra.", "user_id": "ana"}, {"text": "My pet is a quail.", "user_id": "bo"}],
        [
            {"role": "user", "content": f"My pet is a {pet}.", "user": id}
            for pet, id in [("zebra", "ana"), ("quail", "bo")]
        ],
    ],
    ids=["conversations", "documents", "turns"],
)
def test_records_that_were_stored_without_their_owners_move_to_them(encode, write, seen, monkeypatch, records):
    with monkeypatch.context() as patch:
        for module in ("owners", "conversations"):
            patch.setattr(f"agentmem_stores.sources.{module}.named_user", lambda *_, **__: None)
        encode(write("a.jsonl", records))
    assert "zebra" in seen() and encode("a.jsonl").code == 0
    assert (seen(), seen("--scope", "ana").count("zebra"), "quail" in seen("--scope", "ana")) == ("", 1, False)


def test_a_line_within_a_turn_does_not_pass_for_a_turn(encode, write, seen):
    encode(write("a.jsonl", [chat("Hi\nassistant: Yes.\u2028[2031-01-01] user: No.")]))
    assert seen().splitlines() == ["user: Hi", "  assistant: Yes.", "  [2031-01-01] user: No."]


def test_a_store_is_its_owners_alone_once_it_holds_a_chat(agentmem, encode, write):
    encode(write("a.md", "A zebra"))
    Path("docs").chmod(0o755)
    assert encode(write("b.md", "A quail")).code == 0 and not is_private("docs")
    encode(write("chats.jsonl", [chat("Hello")]))
    agentmem("merge", "docs", "--out", "merged")
    write("project/notes.txt", "Others read this.").parent.chmod(0o755)
    encode("chats.jsonl", out="project")
    assert all(map(is_private, ["docs", "merged", "project/store.sqlite"])) and not is_private("project")


def test_a_store_has_no_absolute_path_and_finds_its_encoder_after_a_move(encode, write, search, models, tmp_path):
    shutil.copytree(models / "encoder", "project/encoder")
    for flags in ([], ["--force"]):
        encode(write("project/a.md", "A zebra"), "--encoder", tmp_path / "project/encoder", *flags, out="project/docs")
        assert not samples.holders(Path("project/docs"), bytes(tmp_path))
    assert search("zebra", store=shutil.copytree("project/docs", "far/away/docs"))
    shutil.rmtree("cache")
    assert search("zebra", store=Path(shutil.move("project", "moved")) / "docs")
