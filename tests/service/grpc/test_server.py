"""Keys, TLS, limits, deadlines, health and draining over gRPC."""

import asyncio
import logging
import queue
import signal
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme
from tritonclient.grpc import service_pb2

from gemmserve import GemmserveError
from gemmserve.service.grpc.calls import OPEN, Calls
from gemmserve.service.grpc.receiver import Receiver
from gemmserve.service.server import listen
from gemmserve.service.settings import ServerSettings
from tests.service.grpc.common import (
    ANSWER,
    NOT_SERVING,
    SERVICE_UNKNOWN,
    SERVING,
    health,
    refusal,
    request,
    scripted,
    stub_for,
)
from tests.serving import server_process, serving, wait_until


def waiting(served):
    return len(served.core.manager.queues[0])


def test_keys_and_their_rights(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gemmserve")
    (keys := tmp_path / "keys").write_text("runner run\nkeeper store\n")
    with scripted(tmp_path / "store", api_key_file=keys, access_log=True) as (served, stub, _):
        runner, keeper, wrong = (
            [("authorization", f"Bearer {key}")] for key in ("runner", "keeper", "wrong")
        )
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert health(stub) == SERVING
        methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
        for name in {method.name for method in methods} - {"ServerLive", "ServerReady"}:
            method = stub.channel.unary_unary(f"/inference.GRPCInferenceService/{name}")
            for key in (None, wrong):
                assert refusal(method, b"", metadata=key)[0] in ("UNAUTHENTICATED", "UNIMPLEMENTED")
        assert stub.ModelReady(service_pb2.ModelReadyRequest(name="relu"), metadata=keeper).ready
        assert refusal(stub.ModelInfer, request(), metadata=keeper)[0] == "PERMISSION_DENIED"
        assert stub.ModelInfer(request(), metadata=runner).raw_output_contents == ANSWER
        last = [record for record in caplog.records if record.msg == "request"][-1]
        assert (last.path, last.status, last.client) == ("ModelInfer", 200, "127.0.0.1")

        sent = queue.Queue()
        answers = stub.ModelStreamInfer(iter(sent.get, None), metadata=runner)
        sent.put(request())
        assert not next(answers).error_message
        keys.write_text("keeper store\n")
        served.app.guard.reread_keys()
        sent.put(request())
        assert "valid key" in next(answers).error_message
        sent.put(None)


def test_tls_with_and_without_client_certificates(tmp_path):
    authority, ours, trusted = trustme.CA(), tmp_path / "ours.pem", tmp_path / "trusted.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.cert_pem.write_to_path(trusted)
    anonymous = grpc.ssl_channel_credentials(trusted.read_bytes())
    known = grpc.ssl_channel_credentials(trusted.read_bytes(), *[ours.read_bytes()] * 2)
    for roots, good, bad in ((None, anonymous, None), (trusted, known, anonymous)):
        settings = {"ssl_certfile": ours, "ssl_ca_certs": roots, "grpc_port": 0, "threads": 1}
        with serving(tmp_path / "store", **settings) as served:
            with stub_for(served, good) as stub:
                assert health(stub) == SERVING
            with stub_for(served, bad) as stub:
                assert refusal(stub.ServerLive, service_pb2.ServerLiveRequest())[0] == "UNAVAILABLE"


def test_sizes_are_limited_as_over_http(tmp_path):
    limits = {"max_grpc_size": "1MiB", "max_json_size": "4KiB", "max_in_flight_size": "2MiB"}
    with scripted(tmp_path, max_header_size="2KiB", **limits) as (_, stub, script):

        def why(message, **options):
            status, details = refusal(stub.ModelInfer, message, **options)
            assert status == "RESOURCE_EXHAUSTED", details
            return details

        large = request(x=np.zeros((300, 1000), np.float32))
        assert "1048576" in why(large)
        for coding in (grpc.Compression.Gzip, grpc.Compression.Deflate):
            assert "--max-grpc-size" in why(large, compression=coding)
            fits = request(x=np.ones((50, 1000), np.float32))
            answer = stub.ModelInfer(fits, compression=coding)
            assert answer.raw_output_contents == fits.raw_input_contents
        script.runs.clear()
        assert "--max-in-flight-size" in why(request(x=np.zeros((200, 1000), np.float32)))
        assert "--max-json-size" in why(request(id="a" * 70_000))
        assert "metadata" in why(request(), metadata=[("padding", "a" * 3000)])
        assert not script.runs
        assert stub.ModelInfer(request()).raw_output_contents == ANSWER


def test_a_full_queue_deadlines_and_cancellation(tmp_path):
    with scripted(tmp_path, max_queue=2) as (served, stub, script):
        script.gate.clear()
        running = stub.ModelInfer.future(request())
        wait_until(lambda: script.runs)
        assert refusal(stub.ModelInfer, request(), timeout=0.1)[0] == "DEADLINE_EXCEEDED"
        wait_until(lambda: waiting(served) == 0)
        left, stream = stub.ModelInfer.future(request()), stub.ModelStreamInfer(iter([request()]))
        wait_until(lambda: waiting(served) == 2)
        refused = stub.ModelInfer.future(request())
        assert refused.code() == grpc.StatusCode.UNAVAILABLE
        trailers = dict(refused.trailing_metadata())
        assert trailers["gemmserve-code"] == "overloaded"
        assert int(trailers["grpc-retry-pushback-ms"]) >= 1000
        assert health(stub) == SERVING
        for one in (left, stream):
            one.cancel()
        wait_until(lambda: waiting(served) == 0)
        script.gate.set()
        assert running.result().raw_output_contents == ANSWER and len(script.runs) == 1
        metrics = served.http.get("/metrics").text
        assert 'code="503",device="none",operator="infer"} 1' in metrics
        assert 'code="504"' in metrics


def test_the_requests_of_a_stream_share_a_batch(tmp_path):
    with scripted(tmp_path) as (served, stub, script):
        script.gate.clear()
        first = stub.ModelInfer.future(request())
        wait_until(lambda: script.runs)
        answers = stub.ModelStreamInfer(iter([request()] * 3))
        wait_until(lambda: waiting(served) == 3)
        script.gate.set()
        assert [one.infer_response.raw_output_contents for one in answers] == [ANSWER] * 3
        assert first.result().raw_output_contents == ANSWER and len(script.runs) == 2


def test_requests_that_have_arrived_go_on_together_and_wait_for_no_other():
    async def scenario():
        receiver, order, rest_is_sent = Receiver(ServerSettings()), [], asyncio.Event()

        async def receive(name, turns):
            async def read(seconds):
                for _ in range(turns):
                    await asyncio.sleep(0)
                if name == "slow":
                    await rest_is_sent.wait()
                order.append(f"{name} read")
                return b""

            call = SimpleNamespace(reserve=int)
            await receiver.receive(SimpleNamespace(call=call, read=read, client=tuple))
            order.append(name)

        slow, *others = map(asyncio.create_task, map(receive, ("slow", "a", "b"), (0, 1, 4)))
        for _ in range(20):  # turns, with no time to sleep in
            await asyncio.sleep(0)
        assert order == ["a read", "b read", "a", "b"]
        rest_is_sent.set()
        await asyncio.gather(slow, *others)

    asyncio.run(scenario())


def test_draining_finishes_what_was_accepted_and_ends_streams(tmp_path):
    with scripted(tmp_path, shutdown_delay=1) as (served, stub, script):
        assert next(health(stub, "other", "Watch")) == SERVICE_UNKNOWN
        assert refusal(lambda name: health(stub, name), "other")[0] == "NOT_FOUND"
        states, sent = health(stub, method="Watch"), queue.Queue()
        assert next(states) == SERVING
        script.gate.clear()
        stream = stub.ModelStreamInfer(iter(sent.get, None))
        sent.put(request())
        wait_until(lambda: script.runs)
        served.server.should_exit = True
        assert (health(stub), health(stub, "liveness")) == (NOT_SERVING, SERVING)
        assert not stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        late = stub.ModelInfer.future(request())
        assert list(states) == [NOT_SERVING]  # which ends with the delay
        wait_until(lambda: not served.server.servers[0].is_serving())
        script.gate.set()
        assert late.result().raw_output_contents == ANSWER
        assert next(stream).infer_response.raw_output_contents == ANSWER
        assert refusal(next, stream)[0] == "UNAVAILABLE"
        sent.put(None)


@pytest.mark.parametrize(
    ("address", "ours", "other"),
    [("0.0.0.0", "ipv4:127.0.0.1:9", "ipv6:%5B::1%5D:9"), ("::", "ipv6:%5B::1%5D:9", "ipv4:1:9")],
)
def test_a_wildcard_serves_one_version_of_ip_as_http_does(address, ours, other):
    calls = Calls(SimpleNamespace(settings=ServerSettings()), None, address)
    calls.admit(SimpleNamespace(context=SimpleNamespace(peer=lambda: ours)), OPEN)
    with pytest.raises(GemmserveError, match="--host"):
        calls.admit(SimpleNamespace(context=SimpleNamespace(peer=lambda: other)), OPEN)


def test_a_process_has_its_port_to_itself_and_stops_cleanly(tmp_path):
    with server_process(tmp_path / "store", "--devices=cpu", "--grpc-port=0") as served:
        assert served.grpc.startswith("127.0.0.1:")
        with pytest.raises(RuntimeError, match="bind"):
            grpc.server(None).add_insecure_port(served.grpc)  # which asks for SO_REUSEPORT
        with pytest.raises(GemmserveError, match="--grpc-port"):
            listen(ServerSettings(grpc_port=served.grpc.partition(":")[2]), "grpc_port")
        with stub_for(served) as stub:
            assert health(stub) == SERVING
            served.process.send_signal(signal.SIGTERM)
            assert served.process.wait(30) == 0
    assert all(line[0] == "{" for line in (tmp_path / "store.log").read_text().splitlines())
