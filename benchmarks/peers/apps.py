"""Two small servers to compare with. The variable WEIGHTS names a .npy file of float32."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from gemmserve import Engine, TensorInfo


def bare() -> ASGIApp:
    """The floor: one row of raw floats in and out of our kernel, with no checks at all."""
    weights = np.load(os.environ["WEIGHTS"])
    row = TensorInfo((1, len(weights)))
    function = Engine(threads=1, devices="cpu").configure("gemm", a=row, b=weights)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
        answer = b""  # to a probe of readiness
        if body:
            answer = function.run(a=np.frombuffer(body, np.float32).reshape(1, -1)).data.tobytes()
        headers = [(b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})

    return app


class Matrix(BaseModel):
    a: list[list[float]]


def lists() -> FastAPI:
    """What one would write first: pydantic lists, and NumPy."""
    weights, app = np.load(os.environ["WEIGHTS"]), FastAPI()

    @app.get("/ready")
    async def ready() -> None: ...

    @app.post("/", response_model=Matrix)
    async def multiply(request: Matrix) -> Any:
        return {"a": (np.array(request.a, np.float32) @ weights).tolist()}

    return app
