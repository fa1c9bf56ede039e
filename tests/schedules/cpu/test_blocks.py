import pytest

from tunecli.schedules.cpu.blocks import Split
from tunecli.sizes import Symbol


@pytest.mark.parametrize("least", [0, 1, 5, 8, 9, 16, 30])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_an_open_split_lists_the_sizes_of_every_fixed_one(least, size):
    fixed = {one for total in range(max(least, 1), 99) for one in Split.at_most(total, size).sizes}
    assert set(Split.at_most(Symbol("rows", least, 98).size, size).sizes) == fixed
