import pytest

from chatflow.records.errors import suggest


@pytest.mark.parametrize(
    ("name", "known", "advice"),
    [
        ("h100", ["a100-80gb", "h100-80gb", "h200"], 'did you mean "h100-80gb"?'),
        ("h100", ["h100-80gb-sxm5-hbm3", "h200"], 'did you mean "h100-80gb-sxm5-hbm3"?'),
        ("step", ["stop", "step_limit", "steps"], 'did you mean "steps"?'),
        ("h300", ["a100-80gb", "h200"], 'did you mean "h200"?'),
        ("", ["b", "a"], "choose from a, b"),
        ("a", [], "there are none to choose from"),
    ],
)
def test_a_name_is_completed_before_it_is_corrected(name, known, advice):
    assert suggest(name, known) == advice
