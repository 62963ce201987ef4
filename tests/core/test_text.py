import pytest

from tl_circuits.core.text import listed


@pytest.mark.parametrize(
    ("items", "most", "expected"),
    [("a", None, "a"), ("abc", None, "a, b and c"), ("abc", 3, "a, b and c"), ("abcd", 2, "a, b and 2 more")],
)
def test_a_list_names_the_first_items_and_counts_the_rest(items, most, expected):
    assert listed(list(items), most) == expected
