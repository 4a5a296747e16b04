"""What one large body costs: memory, and the wait of other streams."""

import asyncio
import gzip
import itertools
import time

from benchmarks import traffic
from benchmarks.http1 import chunk
from chaos.real.bodies import random_body
from chaos.real.rig import ALONE, BOTH, BUFFERED, MEDIA_MODEL, open_rig
from chaos.real.verdict import require, until
from chaos.shapes import MESSAGES, SHAPES, shaped

_BODY_BYTES = 20_000_000
# Translation copies short strings, and takes no more than 8 MiB of them.
_HISTORY_BYTES = 8_000_000
_LEAST_BYTES = 1_000_000
# Enough to load the code of a long translation.
_WARMING_BYTES = 200_000
_MOST_TIMES_BODY = 2.5
_TOKEN_SECONDS = 0.005
_LONGEST_STALL_SECONDS = 1.0


def _shaped_request(shape, size):
    return shaped(shape, MESSAGES, min(size, _HISTORY_BYTES), traffic.MODEL), {}, traffic.MESSAGES_PATH


def large_requests(size=_BODY_BYTES):
    """By name: a body of `size` bytes before any compression, its headers and its path."""
    body = random_body(size)
    field = b'--cut\r\ncontent-disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    form = field % (b"model", MEDIA_MODEL.encode()) + field % (b"file", body) + b"--cut--\r\n"
    return {
        "edited": (body, {}, traffic.CHAT_PATH),
        "compressed": (gzip.compress(body, 1), {"content-encoding": "gzip"}, traffic.CHAT_PATH),
        "multipart": (
            form,
            {"content-type": "multipart/form-data; boundary=cut"},
            "/v1/audio/transcriptions",
        ),
        "translated": (body, {}, traffic.MESSAGES_PATH),
        "translated history": _shaped_request("turns", size),
    }


async def _added_bytes(rig, name, request, resting):
    """For each stage, how far this request takes its memory above `resting`."""
    pods = [stage[0] for stage in rig.pods]
    for pod in pods:
        pod.reset_peak()
    with rig.doing(name):
        require((reply := await rig.post(*request)).ok, reply)
        await rig.check_unharmed()
    return [(pod.peak_mib() - base) * 2**20 for pod, base in zip(pods, resting, strict=True)]


async def _peaks(engine, stages, shapes):
    ratios = {}
    async with open_rig(engine, stages) as rig:
        pods = [stage[0] for stage in rig.pods]
        for request in large_requests(1000).values():
            await rig.post(*request)
        resting = [pod.rss_mib() for pod in pods]
        requests = large_requests()
        del requests["translated history"]
        for name, request in requests.items():
            *earlier, last = await _added_bytes(rig, name, request, resting)
            ratios[name] = last / _BODY_BYTES
            for added in earlier:
                ratios["routed"] = max(ratios.get("routed", 0), added / _BODY_BYTES)
        kept = max([await pod.shrinks_to(base) for pod, base in zip(pods, resting, strict=True)])
    for shape, size in itertools.product(shapes, (_LEAST_BYTES, _HISTORY_BYTES)):
        # These bodies are smaller, so each gets a new process: what one leaves would count against the next.
        async with open_rig(engine, stages[-1:]) as rig:
            await rig.post(*_shaped_request(shape, _WARMING_BYTES))
            request = _shaped_request(shape, size)
            (added,) = await _added_bytes(rig, shape, request, [rig.pod.rss_mib()])
            ratios[f"{shape} {len(request[0]) / 1e6:.1f} MB"] = added / len(request[0])
    summary = ", ".join(f"{name} {ratio:.1f}x" for name, ratio in ratios.items()) + f"; {kept:.0f} MiB kept"
    require(max(ratios.values()) < _MOST_TIMES_BODY, summary)
    return summary


async def peak(engine):
    return await _peaks(engine, BOTH, SHAPES)


async def peak_buffered(engine):
    return await _peaks(engine, BUFFERED, ("turns", "short turns", "calls"))


async def largest(engine):
    """The largest body that the defaults let in must fit, whatever is done to it."""
    figures = []
    for name, stages in (("full duplex", ALONE), ("BUFFERED", BUFFERED)):
        async with open_rig(engine, stages) as rig:
            for kind, request in large_requests((32 << 20) - 1000).items():
                with rig.doing(f"{name}, {kind}"):
                    require((reply := await rig.post(*request)).ok or reply.status == 413, reply)
                    await rig.check_unharmed()
                figures += [] if reply.ok else [f"{kind} got {reply.status}"]
            figures.append(f"{name} peak {rig.pod.peak_mib():.0f} MiB")
    return ", ".join(figures)


async def stall(engine):
    """Timed: the longest gap in a stream of tokens while a large body crosses the same pods."""
    arrivals, stalls, requests = [], {}, large_requests()

    async def tokens(connection, request):
        await connection.begin_stream()
        while len(stalls) < len(requests):
            await connection.write(chunk(traffic.text_event("word")))
            await asyncio.sleep(_TOKEN_SECONDS)
        await connection.end_stream()

    async with open_rig(engine) as rig, asyncio.TaskGroup() as tasks:
        with rig.provider.script(tokens) as headers:
            body = traffic.request_body(200, stream=True)
            tasks.create_task(rig.post(body, headers, on_part=lambda _: arrivals.append(time.monotonic())))
            await until(lambda: arrivals, "tokens flow")
        for name, request in requests.items():
            del arrivals[:-1]
            reply = await rig.post(*request)
            require(reply.ok, f"{name}: {reply}")
            stalls[name] = max(b - a for a, b in itertools.pairwise([*arrivals, time.monotonic()]))
    summary = ", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in stalls.items())
    require(max(stalls.values()) < _LONGEST_STALL_SECONDS, summary)
    return summary


SCENARIOS = (peak, peak_buffered, largest, stall)
