import numpy as np

from edgecount.utils import allocate_pooled_array


def test_buffer_is_reused_only_after_all_views_are_collected():
    first = allocate_pooled_array((2000, 1000, 3))
    address = first.ctypes.data
    view = np.asarray(first[5:9].T)[..., ::2]
    del first
    second = allocate_pooled_array((2000, 1000, 3))
    assert not np.shares_memory(second, view)
    del view
    assert allocate_pooled_array((2000, 1000, 3)).ctypes.data == address != second.ctypes.data
