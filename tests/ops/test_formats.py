import pytest

from tunecli.ops.formats import LAYER_FORMATS, tolerances_of
from tunecli.ops.narrow import Formats
from tunecli.schedules.registry import templates


@pytest.mark.parametrize("name", LAYER_FORMATS)
def test_every_format_of_a_layer_has_a_template(name):
    assert any(name in template.precisions for template in templates())


def test_a_dtype_takes_the_tolerances_of_its_own_format():
    assert tolerances_of("float32").result == 1e-4
    assert tolerances_of("uint8") == tolerances_of("int8")
    assert tolerances_of("int64").result == 0


@pytest.mark.parametrize("name", ["int4", "float9"])
def test_a_narrow_task_refuses_a_format_that_its_input_cannot_have(name):
    with pytest.raises(ValueError, match=name):
        Formats(name)
