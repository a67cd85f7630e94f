"""The HTTP server: batching, status codes and the OpenAPI schema."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

import hf_tsfm
from hf_tsfm.hub import server
from hf_tsfm.hub.endpoint import EndpointHandler, SeriesJob
from hf_tsfm.hub.request import parse_request
from tests.hub.helpers import find_free_port, send_request, wait_for_port, wait_until
from tests.tiny import assert_close, tiny_model, wave

MODEL = tiny_model("timesfm")


@pytest.fixture(scope="module")
def port():
    config = uvicorn.Config(server.create_app(EndpointHandler(MODEL)), port=find_free_port(), log_config=None)
    instance = uvicorn.Server(config)
    threading.Thread(target=instance.run, daemon=True).start()
    wait_until(lambda: instance.started)
    yield config.port
    instance.should_exit = True


def submit_concurrently(bodies):
    """Return each body's response or exception, and the number of requests in each model call."""
    handler, batch_sizes = EndpointHandler(MODEL), []
    forecast_series = handler.forecast_series
    handler.forecast_series = lambda jobs: batch_sizes.append(len(jobs)) or forecast_series(jobs)
    batcher = server.RequestBatcher(handler)

    async def submit_all():
        jobs = [SeriesJob.from_request(parse_request(body)) for body in bodies]
        return await asyncio.gather(*map(batcher.submit, jobs), return_exceptions=True)

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, submit_all()).result(), batch_sizes


def test_concurrent_requests_with_equal_parameters_share_a_model_call():
    horizons = [5, 7] * 16
    series = [wave(20 + index, index) for index in range(32)]
    responses, batch_sizes = submit_concurrently(
        {"inputs": values.tolist(), "parameters": {"horizon": horizon}}
        for values, horizon in zip(series, horizons, strict=True)
    )
    assert batch_sizes == [16, 16]
    for response, values, horizon in zip(responses, series, horizons, strict=True):
        assert_close(response["quantiles"], MODEL.forecast([values], horizon).quantiles)


def test_invalid_request_fails_alone_and_names_its_own_series():
    inputs = [[[1, 2, 3]], [[4, 5], [6, 8]], [[1, 2], [None]], [[[1, 2], [3, 4]]]]
    responses, _ = submit_concurrently({"inputs": values} for values in inputs)
    assert isinstance(responses[2], ValueError) and "Series 1" in str(responses[2])
    for index in (0, 1, 3):
        assert_close(responses[index]["point"], MODEL.forecast(inputs[index], 24).point)


def test_batch_stays_within_the_step_limit(monkeypatch):
    monkeypatch.setattr(server, "MAX_FORECAST_STEPS", 50)
    assert submit_concurrently([{"inputs": [1, 2]}] * 5)[1] == [2, 2, 1]


def test_concurrent_clients_get_their_own_forecasts(port):
    bodies = [{"inputs": wave(40, seed).tolist()} for seed in range(12)] + [{"inputs": [{"y": 1}, {"y": 3}]}]
    with ThreadPoolExecutor(len(bodies)) as executor:
        *responses, table_response = executor.map(lambda body: send_request(port, body), bodies)
    assert table_response == (200, EndpointHandler(MODEL)(bodies[-1]))
    for seed, (status, response) in enumerate(responses):
        assert status == 200
        assert_close(response["point"], MODEL.forecast([wave(40, seed)], 24).point)


@pytest.mark.parametrize(
    ("body", "expected_status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b"\xff{", 400, "not valid JSON"),
        (b'{"inputs": [1, NaN]}', 400, "as null"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b'{"inputs": [1, 1e999]}', 400, "Series 0"),
        (b"[1, 2]", 400, "must be a JSON object"),
        (b'{"inputs": [1], "parameters": {"horizon": 1001}}', 400, "horizon"),
        (b" " * 200_001, 413, "200,000 bytes"),
    ],
    ids=range(8),
)
def test_invalid_body_gets_a_client_error(port, monkeypatch, body, expected_status, message):
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 200_000)
    status, response = send_request(port, body)
    assert status == expected_status and message in response["error"]


def test_openapi_schema_describes_the_body_and_all_references_resolve(port):
    _, document = send_request(port, path="/openapi.json")
    schemas = document["components"]["schemas"]
    assert {"SeriesRequest", "TableRequest"} <= set(re.findall(r"schemas/(\w+)", json.dumps(document["paths"])))
    assert set(re.findall(r'"\$ref": "[^"]*/(\w+)"', json.dumps(document))) <= set(schemas)
    assert {"horizon", "freq", "future"} <= set(schemas["TableParameters"]["properties"])


@pytest.mark.slow
def test_command_serves_the_named_model():
    port = find_free_port()
    command = [sys.executable, "-m", "hf_tsfm", "serve", "--model", "nano", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_port(port, process)
            health, (_, response) = send_request(port, path="/health"), send_request(port, {"inputs": [5, 7, 6]})
        finally:
            process.kill()
        assert "127.0.0.1" in process.stderr.read() and health == (200, {"status": "ok"})
    assert_close(response["point"], hf_tsfm.load("nano").forecast([[5, 7, 6]], 24).point)
