import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_stores.privacy import redaction, secrets
from agentmem_stores.privacy.redaction import Redactor, redacted
from benchmarks.secret_forms import forms
from benchmarks.secret_rows import ROWS, filled
from tests import logs, samples

KEY = "q7Lm" + "x2Rv" * 7


@pytest.mark.parametrize(
    ("template", "value"),
    [
        *((f"{before}{{}}", f"sk-{KEY}") for before in ("line\\n", "\x1b[32m", "密钥")),
        *(("found {} here", prefix + KEY) for prefix in ("gsk_", "xai-", "whsec_", "ya29.", "hvs.")),
        ("Authorization: token {}", KEY),
        ("Cookie: theme=dark; sid={}", KEY),
        ("curl -u admin:{} https://example.com", "hunter"),
        ("mysql -u root -p{} shop", "hunter"),
        ("AccountName=a;AccountKey={};Suffix=b", f"{KEY}=="),
        ("DB_PASS={}", "hunter"),
        ("DB_PASS={}", "$ecret99"),
        ("AZURE_OPENAI_KEY={}", KEY),
        ("API_TOKEN={}", KEY * 20),
        ('os.environ["API_KEY"] = "{}"', KEY),
        ("My API key is {}.", KEY),
        ("the password for the staging db is {}", "Otter2024!"),
        ("<password>{}</password>", "hunter"),
        ('<add key="ApiToken" value="{}"/>', KEY),
        ("CREATE USER a IDENTIFIED BY '{}';", "hunter"),
        ("- name: DB_PASSWORD\n  value: {}", "hunter"),
        ("db:\n  password: {}\n  port: 1", "hunter"),
        ("from {} at 2024:05:15", "2001:db8::8a2e:7334"),
    ],
)
def test_a_secret_goes_and_the_rest_stays(template, value):
    assert redacted(template.format(value)).replace("<ip-", "<secret-") == template.format("<secret-1>")


@pytest.mark.parametrize(
    "text",
    [
        "connect(password=password, key=lambda row: row[0])",
        "export API_KEY=$API_KEY TOKEN=${TOKEN} PWD=/srv/app",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b, call_Ab3dEf6hIj9kLm2nOp5qRs8t",
        "cache_key: 3f786850e387550fdab836ed, max_tokens: 4096, 12 passed",
        "session_id: 0b5e7c1a-1111-4222-8333-444455556666",
        "the password is wrong; import sk_learn_helpers_for_models",
    ],
)
def test_hashes_ids_paths_and_code_stay(text):
    assert redacted(text) == text


def test_every_form_that_the_rules_were_tuned_on_is_caught():
    assert [text for text, secret in forms(0) if secret in redacted(text)] == []


def test_a_secret_in_an_argument_goes_where_it_is_repeated():
    (redactor := Redactor()).learn({"db_pass": "hunter"})
    assert redactor.text("tried hunter") == "tried <secret-1>"


@given(st.lists(st.sampled_from(["password", "=", " ", '"', "key", "\\n", "\n", KEY, "İ", "://", ":", "@", "密码"])))
def test_spans_are_in_order_and_apart(parts):
    ends = [0, *(end for span in secrets.secret_spans("".join(parts)) for end in span), len("".join(parts))]
    assert ends == sorted(ends)


def test_stored_episodes_are_redacted_again_by_newer_rules(agentmem, tmp_path, monkeypatch):
    task = f"Use gsk_{KEY} with password: 'Otter2024'"
    samples.write(tmp_path / "old.jsonl", [logs.chat(task, ("ship", {"order": "A"}, "ok"))])
    samples.write(tmp_path / "new.jsonl", [logs.shipping(1)])
    with monkeypatch.context() as earlier:
        earlier.setattr(redaction, "secret_spans", lambda _: [])
        agentmem("extract-guidelines", "old.jsonl", "--out", "rules", "--no-model")
    with sqlite3.connect(tmp_path / "rules/store.sqlite") as store:
        store.execute("UPDATE episodes SET redaction = 'of the first rules'")
    store.close()
    assert samples.holders(tmp_path / "rules", KEY.encode())
    assert "redacted in 1 stored" in agentmem("extract-guidelines", "new.jsonl", "--out", "rules", "--no-model").err
    assert not samples.holders(tmp_path / "rules", KEY.encode())
    assert samples.holders(tmp_path / "rules", b"Use <secret-2> with password: '<secret-1>'")


def test_secrets_in_commands_files_and_talk():
    assert [text for text, secret in filled(ROWS, 0) if secret in redacted(text)] == []


def test_of_many_ids_that_start_alike_each_keeps_its_own_placeholder():
    ids = [f"user-{number}" for number in (1, 10, 100, 11, 2)]
    (redactor := Redactor()).learn([{"user_id": id} for id in ids] + ["<person-2>"])
    assert redactor.text(" ".join([*ids, ids[1]])) == " ".join(f"<person-{number}>" for number in (1, 3, 4, 5, 6, 3))


def test_a_table_is_read_once_even_if_its_rows_look_like_its_header():
    text = "".join(f"name{number},token\n" for number in range(50))
    assert len(list(secrets._in_columns(text, text))) == 49
