import itertools
import sys

import pytest

from hf_hybrid_spec.target import patches


def test_the_last_user_to_leave_restores_what_was_there():
    table = {"held": abs}
    places = [((table, key), lambda original, x: (original, x)) for key in ("held", "new")]
    with patches.patched(places):
        with patches.patched(places):
            assert (table["held"](1), table["new"](2)) == ((abs, 1), (None, 2))
        assert table["held"] is not abs
    assert table == {"held": abs}


def test_ctrl_c_at_any_line_of_the_work_leaves_nothing_behind():
    def interrupted_at(moment):
        table, lines = {0: abs, 1: len}, itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename != patches.__file__:
                return None
            if event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with patches.patched(((table, key), print) for key in range(3)):
                assert len(table) == 3
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
            assert table == {0: abs, 1: len}
            with pytest.raises(RuntimeError, match="un-acquired"):
                patches._lock.release()
        return False

    assert len(list(itertools.takewhile(interrupted_at, itertools.count()))) > 20
