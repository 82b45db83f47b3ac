import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rexflow.core.errors import InfrastructureError
from rexflow.evaluation.journal import Cancellation
from rexflow.evaluation.state import Evaluation
from rexflow.store import Store


class SlowStore(Store):
    """The first file is written, and then its answer is held up, or lost."""

    def __init__(self, folder, *, loses_the_answer):
        super().__init__(folder)
        self.written, self.may_answer = threading.Event(), threading.Event()
        self.loses_the_answer = loses_the_answer

    def write(self, path, content):
        super().write(path, content)
        if not self.written.is_set():
            self.written.set()
            assert self.may_answer.wait(60)
            if self.loses_the_answer:
                raise InfrastructureError("no answer")


@pytest.mark.parametrize("loses_the_answer", [False, True])
def test_a_slow_write_holds_up_no_other_and_each_entry_counts_once(tmp_path, loses_the_answer):
    store = SlowStore(tmp_path, loses_the_answer=loses_the_answer)
    evaluation = Evaluation(store, "night")
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(evaluation.append, Cancellation())
        assert store.written.wait(60)
        evaluation.append(Cancellation())
        evaluation.refresh()
        assert (evaluation.entries, slow.done()) == (1, False)
        store.may_answer.set()
    evaluation.refresh()
    assert (evaluation.entries, bool(slow.exception())) == (2, loses_the_answer)
