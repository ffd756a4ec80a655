import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_refresh_provider import compat


@pytest.mark.parametrize("drop", [lambda it: it.cancel(), lambda it: None], ids=["cancelled", "forgotten"])
def test_the_error_of_a_call_that_was_given_up_is_not_logged(drop):
    logged, given_up = [], threading.Event()

    def fail_late():
        given_up.wait()
        raise OSError("a password")

    async def give_up():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))
        with ThreadPoolExecutor(1) as executor:
            outcome = compat.on_thread(executor, fail_late)
            await asyncio.sleep(0)
            drop(outcome)
            del outcome
            await asyncio.sleep(0)
            given_up.set()
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        await asyncio.sleep(0)
        gc.collect()

    asyncio.run(give_up())
    gc.collect()
    assert logged == []


def test_a_call_goes_on_when_its_caller_is_cancelled():
    made, given_up = [], threading.Event()

    async def give_up():
        with ThreadPoolExecutor(1) as executor:
            executor.submit(given_up.wait)
            outcome = compat.on_thread(executor, lambda: made.append("call"))
            await asyncio.sleep(0)
            outcome.cancel()
            await asyncio.wait([outcome])
            given_up.set()

    asyncio.run(give_up())
    assert made == ["call"]
