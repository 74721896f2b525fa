"""What floods, stalls and idle streams may take from a server, and from its other clients."""

import asyncio
import gzip
import math
import queue
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from socket import SHUT_RDWR
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import numpy as np
import onnx
import pytest

from gemmserve.service.grpc.stalls import end_stalled
from tests.service.grpc.common import (
    ANSWER,
    CHANNEL,
    RELU,
    SERVING,
    health,
    refusal,
    request,
    scripted,
    stub_for,
)
from tests.service.grpc.slow_client import SlowClient
from tests.serving import server_process, wait_until

MIB = 1 << 20
INFER, STREAM = (f"/inference.GRPCInferenceService/Model{name}Infer" for name in ("", "Stream"))
CHECK, WATCH = (f"/grpc.health.v1.Health/{name}" for name in ("Check", "Watch"))
CALLERS = [(INFER, "key"), (STREAM, "key"), (INFER, "wrong"), (CHECK, ""), (WATCH, "")]


def resident(served, measure):
    status = Path(f"/proc/{served.process.pid}/status").read_text()
    return int(status.partition(f"{measure}:")[2].split()[0]) * 1024


def flood(served, stub, callers, data, **how):
    """Each caller sends the message and stays. Health is asked all the while."""

    def send(client):
        with suppress(OSError):
            client.send_message(data, **how)

    with ExitStack() as stack, ThreadPoolExecutor(len(callers)) as threads:
        clients = [
            SlowClient(served.grpc, method, authorization=f"Bearer {key}", grpc_encoding="gzip")
            for method, key in callers
        ]
        sends = [threads.submit(send, stack.enter_context(client)) for client in clients]
        # Flow control may hold these back for good: they are not read, or wait for a turn.
        held_back = [(WATCH, ""), *[(INFER, "key"), (CHECK, "")] * ("missing" in how)]
        awaited = [one for one, by in zip(sends, callers, strict=True) if by not in held_back]
        while wait(awaited, timeout=0.02).not_done:
            assert health(stub) == SERVING
        assert health(stub) == SERVING
        for client in clients:
            with suppress(OSError):
                client.shutdown(SHUT_RDWR)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_floods_stay_within_the_budget_and_probes_are_answered(tmp_path):
    budget, largest = 32 * MIB, 4 * MIB  # each flood offers five times the budget
    (keys := tmp_path / "keys").write_text("key\n")
    flags = ["--devices=cpu", "--threads=1", "--grpc-port=0", f"--api-key-file={keys}"]
    flags += [f"--max-in-flight-size={budget}", f"--max-grpc-size={largest}"]
    with server_process(tmp_path / "store", *flags) as served, stub_for(served) as stub:
        assert health(stub) == SERVING
        before = resident(served, "VmRSS")
        Path(f"/proc/{served.process.pid}/clear_refs").write_text("5")  # which resets the peak
        flood(served, stub, CALLERS * 8, bytes(largest))
        flood(served, stub, CALLERS * 8, bytes(largest - 1), missing=1)
        flood(served, stub, CALLERS * 2, bytes(16 * largest), missing=1)
        flood(served, stub, CALLERS * 8, gzip.compress(bytes(16 * largest), 1), is_compressed=True)
        allowed = budget + 3 * largest + 40 * 3 * MIB // 4  # the last for the connections
        assert resident(served, "VmHWM") - before < allowed


def test_few_messages_are_received_at_once_and_none_for_long(tmp_path):
    settings = {"max_in_flight_size": "3MiB", "max_grpc_size": "1MiB", "max_queue": 1}
    with scripted(tmp_path, stall_timeout=0.1, **settings) as (served, stub, _):
        never, method = queue.Queue(), stub.channel.stream_unary(INFER)
        stalled = [method.future(iter(never.get, None)) for _ in range(3)]
        codes = sorted(one.code().name for one in stalled)
        for _ in stalled:
            never.put(None)
        assert codes == ["DEADLINE_EXCEEDED"] * 2 + ["UNAVAILABLE"]
        assert 'code="408",device="none",operator="infer"} 2' in served.http.get("/metrics").text
        assert refusal(method, iter([]))[0] == refusal(method, iter([b"\xff"]))[0]
        assert stub.ModelInfer(request()).raw_output_contents == ANSWER


def test_a_connection_with_many_stalled_calls_blocks_no_other(tmp_path):
    with scripted(tmp_path, max_in_flight_size="64MiB") as (served, stub, _):
        never, method = queue.Queue(), stub.channel.stream_unary(INFER)
        stalled = [method.future(iter(never.get, None)) for _ in range(20)]
        wait_until(lambda: len(served.server.grpc._calls.rpcs) == len(stalled))
        apart = [*CHANNEL, ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(served.grpc, apart) as other:
            assert other.unary_unary(INFER)(request().SerializeToString(), timeout=10)
        for _ in stalled:
            never.put(None)


def test_idle_streams_block_nobody_and_make_way_for_new_ones(tmp_path):
    settings = {"max_in_flight_size": "4MiB", "max_grpc_size": "1MiB", "stall_timeout": 0.5}
    with scripted(tmp_path, **settings) as (served, stub, _):
        sent = [queue.Queue(), queue.Queue()]
        streams = [stub.ModelStreamInfer(iter(one.get, None)) for one in sent]

        def use(index):
            sent[index].put(request())
            assert next(streams[index]).infer_response.raw_output_contents == ANSWER

        use(0), use(1), use(0)
        assert served.app.pipeline.budget.unused == 2 * (MIB + MIB // 8)
        status, details = refusal(next, stub.ModelStreamInfer(iter([request()])))
        assert status == "UNAVAILABLE" and "--max-grpc-size" in details
        assert stub.ModelInfer(request()).raw_output_contents == ANSWER
        wait_until(lambda: stub.ModelStreamInfer(iter([])).code() == grpc.StatusCode.OK)
        assert "idle" in refusal(next, streams[1])[1]
        use(0)
        for one in sent:
            one.put(None)


@pytest.mark.parametrize("largest", ["32KiB", "1MiB"])
def test_all_the_streams_that_may_be_open_leave_room_for_http(tmp_path, largest):
    with scripted(tmp_path, max_in_flight_size="4MiB", max_grpc_size=largest) as (served, stub, _):
        never = queue.Queue()
        streams = [
            stub.ModelStreamInfer(chain([request()], iter(never.get, None))) for _ in range(30)
        ]
        for stream in streams:
            with suppress(grpc.RpcError):
                next(stream)
        assert 1.75 * MIB < served.app.pipeline.budget.unused <= 2.25 * MIB
        large = onnx.load_from_string(RELU)
        large.doc_string = "a" * MIB  # its import claims all that an import may
        served.client.models.put("large", large.SerializeToString())
        refused = served.http.post("/v2/models/relu/infer", content=bytes(100_000))  # as JSON
        assert refused.status_code == 503 and "gRPC streams" in refused.text
        for _ in streams:
            never.put(None)


@pytest.mark.parametrize("method", [INFER, STREAM], ids=["unary", "stream"])
def test_a_client_that_reads_no_answers_holds_little_and_is_cut_off(tmp_path, method):
    large = request(x=np.zeros((40, 1000), np.float32))
    message = large.SerializeToString()
    with scripted(tmp_path, stall_timeout=0.2, max_grpc_size="1MiB") as (served, stub, script):
        stub.ModelInfer(large)  # requests that wait for their plan hold less, so more would be read
        script.runs.clear()
        with SlowClient(served.grpc, method) as client:
            for _ in range(20):
                client.send_message(message)
            client.wait()
        assert 1 <= len(script.runs) <= 4
        assert stub.ModelInfer(request()).raw_output_contents == ANSWER


def test_a_message_that_came_while_the_event_loop_was_busy_has_not_stalled():
    async def scenario():
        rpc = SimpleNamespace(read_by=0.0, written_by=math.inf, error=None, abort=AsyncMock())

        class Rpcs(dict):
            def items(self):  # its read ends in the turn after it was found late
                yield asyncio.current_task(), rpc
                asyncio.get_running_loop().call_soon(setattr, rpc, "read_by", math.inf)

        watcher = asyncio.create_task(end_stalled(Rpcs(), 0))
        while rpc.read_by < math.inf:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        watcher.cancel()
        assert not rpc.abort.called

    asyncio.run(scenario())


def test_liveness_behind_a_stalled_probe_is_not_taken_for_readiness(tmp_path):
    with scripted(tmp_path) as (served, stub, _), SlowClient(served.grpc, CHECK) as stalled:
        served.app.pipeline.is_draining = lambda: True
        stalled.send_message(b"\x0a", missing=1000)
        wait_until(lambda: served.server.grpc._calls.rpcs)
        assert health(stub, "liveness") == SERVING != health(stub)


def test_probes_pass_a_stalled_one_and_a_full_budget(tmp_path):
    with scripted(tmp_path) as (served, stub, _), SlowClient(served.grpc, CHECK) as stalled:
        stalled.send_message(b"\x0a", missing=1000)
        wait_until(lambda: served.server.grpc._calls.rpcs)
        call = served.app.pipeline.begin()
        call.reserve(served.app.pipeline.budget.limit)
        assert health(stub, "liveness") == SERVING
        assert refusal(stub.ModelInfer, request())[0] == "UNAVAILABLE"
        call.release()
