from types import SimpleNamespace

import pytest

from edgecount.utils import map_ordered


@pytest.mark.parametrize(("size_wh", "max_lookahead"), [((100, 100), 34), ((9504, 6336), 4), ((0, 0), 2)])
def test_map_ordered_preserves_order_with_bounded_lookahead(monkeypatch, size_wh, max_lookahead):
    monkeypatch.setattr("edgecount.utils.concurrency.count_usable_cores", lambda: 16)
    consumed = []
    items = (consumed.append(index) or SimpleNamespace(index=index, size_wh=size_wh) for index in range(200))
    for expected_index, index in enumerate(map_ordered(items, lambda item: item.index)):
        assert index == expected_index and len(consumed) - index <= max_lookahead
    assert index == 199
