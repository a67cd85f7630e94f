"""Throughput of `hf-tsfm serve` with 1 and 32 clients that each send one series. Target: a ratio of at least 4."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time

import numpy as np

CLIENT_COUNTS = (1, 32)
ROUND_COUNT = 3


async def run_client(port: int, body: bytes, deadline: float) -> list[bytes]:
    """Repeat one request until `deadline`. Raw streams keep the client's CPU use far below the server's."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    request = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    responses: list[bytes] = []
    while not responses or time.perf_counter() < deadline:
        writer.write(request)
        header = (await reader.readuntil(b"\r\n\r\n")).lower()
        responses.append(await reader.readexactly(int(header.partition(b"content-length:")[2].split()[0])))
        if not header.startswith(b"http/1.1 200"):
            raise RuntimeError(responses[-1].decode())
    writer.close()
    return responses


async def measure_throughput(port: int, bodies: list[bytes], seconds: float) -> tuple[float, np.ndarray]:
    """Return the requests per second with one client for each body, and each client's last point forecast."""
    start = time.perf_counter()
    responses = await asyncio.gather(*(run_client(port, body, start + seconds) for body in bodies))
    rate = sum(map(len, responses)) / (time.perf_counter() - start)
    return rate, np.array([json.loads(client[-1])["point"][0] for client in responses])


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="nano")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512], help="history lengths")
    parser.add_argument("--seconds", type=float, default=2, help="the duration of one measurement")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "hf_tsfm", "serve", "--model", arguments.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(match[1]) for line in process.stderr or () if (match := re.search(r"port (\d+)", line)))
            for length in arguments.lengths:
                noise = np.random.default_rng(0).normal(size=(max(CLIENT_COUNTS), length))
                series = (100 + 20 * np.sin(np.arange(length) * np.pi / 12) + 5 * noise).round(2)
                bodies = [json.dumps({"inputs": values}).encode() for values in series.tolist()]
                expected = np.vstack([asyncio.run(measure_throughput(port, [body], 0))[1] for body in bodies])
                rates, difference = np.zeros((ROUND_COUNT, len(CLIENT_COUNTS))), 0.0
                for round_index, index in np.ndindex(rates.shape):
                    count = CLIENT_COUNTS[index]
                    rate, points = asyncio.run(measure_throughput(port, bodies[:count], arguments.seconds))
                    rates[round_index, index] = rate
                    difference = max(difference, np.abs(points - expected[:count]).max() / series.std())
                single, concurrent = np.median(rates, axis=0)
                print(
                    f"{arguments.model}, history {length}: {single:,.0f} requests/s with 1 client, {concurrent:,.0f} "
                    f"with 32, ratio {concurrent / single:.1f}. Forecasts differ by at most {difference:.1e} std."
                )
        finally:
            process.terminate()
