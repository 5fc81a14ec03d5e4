"""Playbooks, review files, and the judging of wordings."""

import io
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.records import one_line
from agentmem_stores.guidelines.review import Decision, parse_decisions
from agentmem_stores.guidelines.wording import is_near_duplicate, is_opposite
from agentmem_stores.sources.playbooks import Bullet, playbook_text, read_bullets

COUNTS = st.integers(0, 999)
TEXTS = st.text(min_size=1).map(one_line).filter(lambda text: text.strip("\ufeff"))
BULLETS = st.builds(Bullet, st.sampled_from(["err-00001", "x"]), st.sampled_from(["A & B", "C"]), TEXTS, COUNTS, COUNTS)


def bullets_in(text):
    with patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode()))):
        return read_bullets(Path("-")).items


@given(st.lists(BULLETS, min_size=1, max_size=5))
def test_a_playbook_reads_back_as_it_was_written(bullets):
    bullets.sort(key=lambda bullet: bullet.section)
    assert bullets_in(playbook_text(bullets)) == bullets


def test_a_playbook_as_people_type_it():
    typed = "\ufeffMy playbook\r\n\r\n## TIPS\r\n- [a-1] Helpful = 4, harmful=1::Read every\r\n  page.\r\n"
    assert bullets_in(typed) == [Bullet("a-1", "TIPS", "Read every page.", 4, 1)]
    with pytest.raises(InputError, match="6: a bullet must be"):
        bullets_in(f"{typed}[a-2] helpful=x :: Count.")


def test_a_review_as_people_type_it():
    assert parse_decisions("# mine\n- ID: G-1\n  Status: Pin\n  text: no\n", Path("r")) == [
        Decision("g-1", "pinned", "no")
    ]
    for text, words in [
        ("- id: a\n  staus: x", "r:1: .*'staus'"),
        ("- id: a\n  status: ok", "one of"),
        ("a: b", "list"),
    ]:
        with pytest.raises(InputError, match=words):
            parse_decisions(text, Path("r"))


@pytest.mark.parametrize(
    ("text", "other", "verdict"),
    [
        ("Check the balance before booking a flight.", "Always check the balance before booking flights", "same"),
        ("Pay before shipping.", "Ship after paying.", "same"),
        ("Pay before shipping.", "Ship before paying.", "opposite"),
        ("Before shipping, pay.", "Ship, then pay.", "opposite"),
        ("Retry the charge.", "Don\u2019t retry the charge.", "opposite"),
        ("Enable the cache for builds.", "Disable the cache for builds.", "opposite"),
        ("Wait 5 seconds between calls to the API.", "Wait 50 seconds between calls to the API.", "other"),
        ("Use metres for every length in the report.", "Use feet for every length in the report.", "other"),
    ],
)
def test_wordings(text, other, verdict):
    for a, b in ((text, other), (other, text)):
        assert (is_near_duplicate(a, b), is_opposite(a, b)) == (verdict == "same", verdict == "opposite")
