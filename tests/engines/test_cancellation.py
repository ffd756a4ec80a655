import threading

import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.errors import Cancelled


def test_a_stop_just_before_a_statement_begins_still_interrupts_it():
    cancellation, interrupted = Cancellation(), threading.Event()

    def run_statement():
        cancellation.cancel()
        interrupted.clear()
        if interrupted.wait(30):
            raise OSError("interrupted")

    with (
        pytest.raises(Cancelled, match="was stopped"),
        cancellation.timing(),
        cancellation.interrupting(interrupted.set),
    ):
        run_statement()
