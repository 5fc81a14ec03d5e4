import pytest

from agentmem_compilers.metrics import contains_answer, repetition, wilson_interval


@pytest.mark.parametrize(
    ("reply", "answer", "found"),
    [
        ('{"answer": "The Beatles"}', "beatles", True),
        ("It is Beatles.", "The Beatles", True),
        ("That makes $1,250.00.", "1250", True),
        ("It costs 6.5 dollars", "$6.50", True),
        ("首都は東京です", "東京", True),
        ("Option A", "A", True),
        ("It is 18.5", "18", False),
        ("It is 180", "18", False),
        ("It is -18", "18", False),
        ("Comparison", "Paris", False),
        ("Option B", "A", False),
        ("", "+", False),
    ],
)
def test_answers_count_as_whole_words(reply, answer, found):
    assert contains_answer(reply, [answer]) == found


def test_repetition():
    assert repetition("Arr " * 20) > 0.9
    assert repetition("The sea is salty because of rivers.") == repetition("") == 0


def test_wilson_interval():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 50) == pytest.approx((0, 0.0713), abs=1e-4)
