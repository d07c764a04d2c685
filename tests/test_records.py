import pickle

import pytest

from atoll.records import Record


class Point(Record):
    x: int
    y: int = 2


def test_a_record_is_a_named_tuple():
    point = Point(1)
    assert point == Point(1, 2) == Point(y=2, x=1) == (point.x, point.y) == (1, 2)
    assert repr(point._replace(y=3)) == "Point(x=1, y=3)" and point._asdict() == {"x": 1, "y": 2}
    assert pickle.loads(pickle.dumps(point)).x == 1
    with pytest.raises(AttributeError):
        point.x = 5


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"z": 1})])
def test_missing_extra_and_repeated_fields_are_refused(values, named):
    with pytest.raises(TypeError, match="x, y"):
        Point(*values, **named)
