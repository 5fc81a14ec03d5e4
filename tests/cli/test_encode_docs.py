import os
import shutil
import subprocess

import pytest

from agentmem_compilers.documents import build
from agentmem_compilers.models.embedding.encoder import Encoder
from agentmem_stores.artifact import FORMATS
from tests import samples, tiny


def counts(outcome):
    assert outcome.code == 0, outcome.err
    return tuple(outcome.json[key] for key in ("added", "updated", "unchanged", "removed", "encoded"))


def ids(agentmem, store="docs"):
    return [record["id"] for record in agentmem("inspect", store, "--ids", "--json").json["records"]]


def notes(count, prefix="n"):
    return [{"id": f"{prefix}{number}", "text": f"Note {prefix} {number}"} for number in range(count)]


def test_every_format_is_found_with_its_place(encode, search, write):
    write("in/a.md", "# Plans\n\n" + "Some filler words here.\n\n" * 60 + "# Zebra\n\n" + "Stripes. " * 19)
    write("in/sub/b.pdf", samples.pdf("A cover", "The quail nests"))
    write("in/c.html", "<html>\n<p>A jaguar swims</p>")
    write("in/d.docx", samples.docx("The viper hides"))
    write("in/e.csv", "id,text\n1,Nothing\n2,The koala sleeps\n")
    write("in/f.json", '{"messages": [{"role": "user", "content": "My lynx"}]}')
    write("in/empty.txt", " \n")
    write("in/photo.png", b"\x89PNG")
    outcome = encode("in", "-", stdin="A walrus, piped in.")
    assert counts(outcome)[0] == 8
    assert all(name in outcome.err and name in str(outcome.json["skipped"]) for name in ("empty.txt", "photo.png"))
    places = {"quail": "sub/b.pdf#page=2", "jaguar": "c.html:2", "viper": "d.docx#paragraph=1", "koala": "e.csv:3"}
    places |= {"zebra": "a.md:125", "lynx": "f.json:1#turn=1", "walrus": "stdin:1"}
    assert {word: search(word, "--word-weight", 1)[0]["source"] for word in places} == places


def test_a_change_touches_only_its_document(agentmem, encode, search, write, tmp_path, monkeypatch):
    for name in ("a", "b", "c"):
        write(f"in/{name}.md", f"# One {name}\n\n" + f"{name} filler. " * 20 + f"\n\n# Two {name}\n\n" + "more " * 60)
    assert counts(encode("in"))[:4] == (3, 0, 0, 0)
    write("in/a.md", (tmp_path / "in/a.md").read_text().replace("One a", "Zebra"))
    assert encode("in", "--check").failed(3, "1 to update")
    assert counts(encode("in")) == (0, 1, 2, 0, 2)  # the two chunks under the changed heading
    assert search("zebra")[0]["id"] == "a.md"
    (tmp_path / "in/b.md").unlink()
    monkeypatch.setattr(Encoder, "__init__", lambda *_: pytest.fail("the encoder was loaded"))
    assert counts(encode("in")) == (0, 0, 2, 1, 0)
    assert not samples.holders(tmp_path / "docs", b"b filler")
    monkeypatch.chdir(tmp_path / "in")
    assert counts(encode("a.md", tmp_path / "in/c.md", out="../docs")) == (0, 0, 2, 0, 0)
    assert encode(".", "--check", out="../docs").code == 0


def test_files_of_one_name_do_not_replace_each_other(agentmem, encode, write):
    for folder in ("x", "y", "z"):
        write(f"{folder}/notes.md", f"About {folder}")
    encode("x", "y")
    encode("z/notes.md")
    assert ids(agentmem) == ["notes.md", "y/notes.md", "z/notes.md"]
    assert counts(encode("z", "y", "x")) == (0, 0, 3, 0, 0)


def test_records_without_ids_survive_reordering(encode, search, write):
    write("a.csv", "text\nzebra\nquail\n")
    encode("a.csv")
    write("a.csv", "text\nviper\nquail\nzebra\n")
    assert counts(encode("a.csv")) == (1, 0, 2, 0, 1)
    assert search("zebra")[0]["source"] == "a.csv:4"


def test_replacing_another_file_s_record_is_reported(encode, write):
    encode(write("a.csv", "id,text\n1,zebra\n"))
    assert "replace" not in encode(write("a.csv", "id,text\n1,viper\n")).err
    assert "1 record(s) replace another file's" in encode(write("b.csv", "id,text\n1,quail\n")).err


def test_a_store_keeps_its_prompts_and_a_module_refuses_others(agentmem, encode, search, trained):
    assert encode("zoo.jsonl", "--document-prompt", "p: ").failed(2, "--document-prompt ''", "--force")
    query = "The zebra north pen opens at six."
    assert counts(encode("zoo.jsonl", "--document-prompt", "p: ", "--force"))[4] == 24
    assert search(query)[0]["cosine"] < 0.99
    encode("zoo.jsonl", "--query-prompt", "p: ", "--force")
    assert search(query)[0]["cosine"] == pytest.approx(1)
    assert agentmem("ask", "Hi", "--docs", "docs", "--memorilla", "module.safetensors").failed(
        2, "--document-prompt ''"
    )


def test_pruning_most_of_a_store_needs_force(agentmem, encode, write):
    encode(write("all.jsonl", notes(10)))
    write("all.jsonl", notes(2))
    assert encode("all.jsonl", "--prune").failed(2, "8 of 10", "--force")
    write("all.jsonl", [*notes(2), {"id": "n2"}])
    assert counts(encode("all.jsonl", "--prune", "--force", "--skip-bad"))[3] == 0
    write("all.jsonl", notes(2))
    assert counts(encode("all.jsonl", "--prune", "--force")) == (0, 0, 2, 8, 0)


def test_a_scope_is_pruned_alone_and_cannot_take_another_s_record(agentmem, encode, write):
    encode(write("x.jsonl", notes(3)), "--scope", "x")
    assert encode(write("y.jsonl", notes(1)), "--scope", "y").failed(2, "'n0'", "scope 'x'")
    encode(write("y.jsonl", notes(3, "m")), "--scope", "y")
    assert counts(encode(write("y.jsonl", notes(2, "m")), "--scope", "y", "--prune"))[3] == 1
    assert ids(agentmem) == ["m0", "m1", "n0", "n1", "n2"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("locked.pdf", samples.pdf("x", password="x"), ["encrypted"]),
        ("scan.pdf", samples.pdf(""), ["no readable text"]),
        ("blob.txt", bytes(range(256)), ["binary"]),
        ("twice.jsonl", [{"id": "a", "text": "x"}, {"id": "a", "text": "y"}], ["twice.jsonl:1", "twice.jsonl:2"]),
    ],
    ids=["encrypted", "scanned", "binary", "one id twice"],
)
def test_bad_input_is_named_and_nothing_is_written(encode, write, contents, tmp_path, name, content, words):
    write("in/good.md", "Good")
    encode("in")
    before = contents(tmp_path / "docs")
    write("in/also-good.md", "Also good")
    write(f"in/{name}", content)
    assert encode("in").failed(2, name, *words)
    assert encode("in", out="new").failed(2, name)
    assert (contents(tmp_path / "docs"), (tmp_path / "new").exists()) == (before, False)
    (skipped,) = (outcome := encode("in", "--skip-bad")).json["skipped"]
    assert (name in skipped, name in outcome.err, outcome.json["added"] > 0) == (True, True, True)


def test_another_encoder_of_the_same_width_is_refused_unless_forced(agentmem, encode, search, write, tmp_path):
    other = ["--encoder", tiny.save_encoder(tmp_path / "other", seed=1)]
    encode("-", stdin="A walrus whose source is gone.")
    write("a.md", "A zebra")
    for outcome in (
        encode("a.md", *other),
        agentmem("search", "docs", "x", *other),
        agentmem("verify", "docs", *other),
    ):
        assert outcome.failed(2, "encoder", "other")
    assert counts(encode("a.md", *other, "--force")) == (1, 0, 0, 0, 2)
    assert search("A walrus whose source is gone.", *other)[0]["cosine"] == pytest.approx(1)
    assert agentmem("verify", "docs", *other, "--json").json["warnings"] == []


def test_lost_vectors_are_named_and_encoded_again_from_the_stored_text(agentmem, encode, search, write, tmp_path):
    encode(write("a.jsonl", notes(3)))
    next((tmp_path / "docs/vectors").iterdir()).write_bytes(b"")
    assert agentmem("verify", "docs").failed(2, "damaged", "--force")
    assert encode("a.jsonl").failed(2, "damaged", "--force")
    assert counts(encode(write("b.md", "A zebra"), "--force"))[4] == 4
    assert (agentmem("verify", "docs").code, len(search("note"))) == (0, 4)


def test_places_that_are_not_this_store_are_left_alone(encode, write, built, contents, monkeypatch):
    write("a.md", "A zebra")
    write("mine/vectors/notes.txt", "mine")
    assert encode("a.md", out="lib").failed(2, "skill library")
    assert encode("a.md", out="mine").failed(2, "not a store")
    assert encode("missing.md").failed(2, "missing.md does not exist")
    assert encode("-", stdin=" ").failed(2, "no document")
    encode("a.md")
    before = contents(built / "docs")
    monkeypatch.setitem(FORMATS, "document-store", 0)
    assert encode("a.md", "--force").failed(2, "upgrade agentmem")
    assert contents(built / "docs") == before


def test_a_store_inside_its_own_sources_moves_with_them(encode, search, write, tmp_path):
    write("in/a.md", "A zebra")
    flags = ["--stamp", "in/stamp.txt", "--depfile", "in/deps.txt"]
    assert [counts(encode("in", *flags, out="in/docs"))[:3] for _ in range(2)] == [(1, 0, 0), (0, 0, 1)]
    assert "in/a.md" in (tmp_path / "in/deps.txt").read_text()
    shutil.move(tmp_path / "in", tmp_path / "moved 100% #1")
    assert search("zebra", store="moved 100% #1/docs")[0]["source"] == "a.md:1"


KILLED = """
import os, sys
from agentmem_cli.main import run
from agentmem_compilers.documents import build
from agentmem_stores.collection import writing
build._BATCHES_PER_SAVE = 1
writing._filterable = lambda record: os.kill(os.getpid(), 9) if record.id == "m30" else ()
run(sys.argv[1:])
"""


def test_a_killed_build_shows_the_old_state_and_resumes(agentmem, encode, write, warm):
    encode(write("a.jsonl", notes(2)))
    write("b.jsonl", notes(40, "m"))
    killed = subprocess.run([warm / "python", "-c", KILLED, "encode-docs", "b.jsonl", "--out", "docs"], check=False)
    assert (killed.returncode, ids(agentmem), agentmem("verify", "docs").code) == (-9, ["n0", "n1"], 0)
    assert counts(encode("b.jsonl")) == (40, 0, 0, 0, 0)


def test_an_interrupted_build_keeps_what_it_encoded(encode, write, monkeypatch):
    write("a.jsonl", notes(10))
    monkeypatch.setattr(build, "_BATCHES_PER_SAVE", 1)
    calls, real = iter(range(3)), Encoder.fitted_documents

    def three_times(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "fitted_documents", three_times)
        assert encode("a.jsonl", "--batch-size", 2).code == 130
    assert counts(encode("a.jsonl")) == (10, 0, 0, 0, 4)


def test_two_writers_at_once_both_land(agentmem, write, models, warm):
    flags, environment = ["--out", "docs", "--encoder", models / "encoder"], os.environ | {"OMP_NUM_THREADS": "1"}
    commands = [[warm / "agentmem", "encode-docs", write(f"{name}.jsonl", notes(30, name)), *flags] for name in "ab"]
    assert [job.wait() for job in [subprocess.Popen(command, env=environment) for command in commands]] == [0, 0]
    assert (len(ids(agentmem)), agentmem("verify", "docs").code) == (60, 0)
