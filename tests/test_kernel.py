from evalray._util.jit import kernel


def test_a_kernel_with_nowhere_to_be_cached_still_runs():
    without_a_file = eval("lambda number: number + 1")
    assert kernel(without_a_file)(1) == 2
