"""`hf-tsfm serve`: the endpoint handler as a FastAPI app that batches concurrent requests."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field, TypeAdapter
from pydantic_core import from_json, to_json

from .. import __version__
from .endpoint import EndpointHandler, Record, SeriesJob
from .limits import MAX_FORECAST_STEPS
from .request import SeriesRequest, TableRequest, parse_request

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 2**20
MAX_CONNECTIONS = 512
# The longest wait for more requests, as a fraction of the previous model call's duration.
MAX_WAIT_FRACTION = 0.1
# A larger body is parsed outside the event loop, which it would otherwise block.
MAX_INLINE_BODY_BYTES = 2**16


class SeriesResponse(BaseModel):
    point: list[list[float | list[float]]] = Field(description="(series, horizon[, channels])")
    mean: list[list[float | list[float]]] = Field(description="(series, horizon[, channels])")
    quantiles: list[list[list[float | list[float]]]] | None = Field(
        description="(series, horizon[, channels], levels)"
    )
    quantile_levels: list[float] | None
    warnings: list[str] = []


class ErrorResponse(BaseModel):
    error: str


class RequestBatcher:
    """Run the model on one thread. The series requests that arrive during one model call form the next batch."""

    def __init__(self, handler: EndpointHandler) -> None:
        self._handler = handler
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="hf-tsfm-model")
        self._pending: list[tuple[SeriesJob, asyncio.Future[Record]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, job: SeriesJob | TableRequest) -> Record | list[Record]:
        if isinstance(job, TableRequest):
            return await self._run_on_model_thread(self._handler.forecast_table, job)
        future = asyncio.get_running_loop().create_future()
        self._pending.append((job, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._run_pending())
        return await asyncio.shield(future)

    async def _run_on_model_thread(self, function: Callable[[Any], Any], argument: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, argument)

    async def _run_pending(self) -> None:
        while self._pending:
            batch, remaining, step_count = [], [], 0
            for job, future in self._pending:
                if job.is_batchable_with(self._pending[0][0]) and step_count + job.step_count <= MAX_FORECAST_STEPS:
                    batch.append((job, future))
                    step_count += job.step_count
                else:
                    remaining.append((job, future))
            self._pending = remaining
            start = time.monotonic()
            await self._run_batch(batch)
            # Without a short wait for the clients just served, they would alternate with the others in two batches.
            client_count, end = len(batch) + len(self._pending), time.monotonic()
            deadline = end + MAX_WAIT_FRACTION * (end - start)
            while 0 < len(self._pending) < client_count and time.monotonic() < deadline:
                await asyncio.sleep(0.001)

    async def _run_batch(self, batch: list[tuple[SeriesJob, asyncio.Future[Record]]]) -> None:
        """Resolve each job's future. A failed batch is bisected, so that an error reaches only the job at fault."""
        try:
            responses = await self._run_on_model_thread(self._handler.forecast_series, [job for job, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            await self._run_batch(batch[: len(batch) // 2])
            await self._run_batch(batch[len(batch) // 2 :])
        else:
            for (_, future), response in zip(batch, responses, strict=True):
                future.set_result(response)


def create_app(handler: EndpointHandler) -> FastAPI:
    # The interactive documentation pages are disabled because they load scripts from a CDN.
    app = FastAPI(title="hf_tsfm", version=__version__, docs_url=None, redoc_url=None)
    batcher = RequestBatcher(handler)
    # The route reads the raw body to limit its size, so its schema is added to the OpenAPI document explicitly.
    body_schema = TypeAdapter(SeriesRequest | TableRequest).json_schema(ref_template="#/components/schemas/{model}")
    definitions = body_schema.pop("$defs")

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post(
        "/",
        response_model=SeriesResponse | list[dict[str, Any]],
        responses={400: {"model": ErrorResponse}, 413: {"model": ErrorResponse}},
        openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": body_schema}}}},
    )
    async def forecast(request: Request) -> Response:
        """Forecast series, or a table's records."""
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return _build_response({"error": f"The request body exceeds {MAX_BODY_BYTES:,} bytes."}, 413)
        try:
            is_small = len(body) <= MAX_INLINE_BODY_BYTES
            job = _parse_job(body) if is_small else await asyncio.to_thread(_parse_job, body)
            return _build_response(await batcher.submit(job))
        except ValueError as error:
            return _build_response({"error": str(error)}, 400)

    app.openapi()["components"]["schemas"] |= definitions
    return app


def serve(handler: EndpointHandler, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve until interrupted. Connections beyond `MAX_CONNECTIONS` get status 503."""
    config = uvicorn.Config(create_app(handler), log_level="warning", limit_concurrency=MAX_CONNECTIONS)
    # Binding here turns a port in use into an OSError, where uvicorn would exit the process.
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        logger.info(f"Serving on {host}, port {listener.getsockname()[1]}. Press Ctrl+C to stop.")
        uvicorn.Server(config).run([listener])


def _parse_job(body: bytearray) -> SeriesJob | TableRequest:
    try:
        decoded = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"The request body is not valid JSON: {error}. Write a missing value as null.") from None
    request = parse_request(decoded)
    return request if isinstance(request, TableRequest) else SeriesJob.from_request(request)


def _build_response(content: object, status_code: int = 200) -> Response:
    return Response(to_json(content), status_code, media_type="application/json")
