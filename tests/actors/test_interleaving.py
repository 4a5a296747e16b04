import pytest
import trio

from payload_processor.actors.interleaving import interleaved


async def test_other_tasks_run_at_pauses_and_only_then():
    ticks, seen = [], []

    async def tick():
        while True:
            ticks.append(None)
            await trio.lowlevel.checkpoint()

    def compute(pause):
        for _ in range(20):
            before = len(ticks)
            # Long enough for the interpreter to switch threads, if another could run.
            sum(1 for _ in range(20_000))
            seen.append((before, len(ticks)))
            pause()
        return "done"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        assert await interleaved(compute) == "done"
        nursery.cancel_scope.cancel()
    assert all(before == after for before, after in seen) and seen[-1][0] >= 18


async def test_an_error_reaches_the_task():
    def compute(pause):
        pause()
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        await interleaved(compute)


async def test_cancellation_ends_the_computation_before_the_task_goes_on():
    steps = []

    def compute(pause):
        try:
            steps.append("begun")
            pause()
            steps.append("went on")
        finally:
            steps.append("ended")

    with trio.CancelScope() as scope:
        scope.cancel()
        await interleaved(compute)
    assert scope.cancelled_caught and steps == ["begun", "ended"]
