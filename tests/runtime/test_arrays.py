import pytest

from tunecli.errors import TargetError
from tunecli.runtime import arrays


@pytest.mark.parametrize("field", ["_TYPE", "_ITEMS", "_DATA", "_RANK", "_DTYPE", "_FLAGS"])
def test_another_layout_of_arrays_is_noticed(field, monkeypatch):
    monkeypatch.setattr(arrays, field, getattr(arrays, field) - 8)
    with pytest.raises(TargetError, match="lays out arrays"):
        arrays._check_offsets()
