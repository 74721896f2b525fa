"""Trains a small LSTM to remove noise, converts it, and streams a signal through a server.

    make example ARGS=stream_lstm

The server keeps nothing between chunks. The states travel with each request, so any replica can
take the next one, and a failed request can be sent again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from examples.common import announce, command_line, connected
from gemmserve import Client, convert_lstm

Array = NDArray[Any]

CELLS = 32


def tones(rng: np.random.Generator, steps: int, batch: int) -> tuple[Array, Array]:
    """Tones of wandering pitch, clean and with noise, each [steps, batch, 1]."""
    time = np.arange(steps).reshape(-1, 1, 1)
    start, drift = rng.uniform(0, 2 * np.pi, (2, batch, 1))
    pitch = 0.2 + 0.1 * np.sin(time / 150 + drift)
    clean = np.sin(start + pitch.cumsum(axis=0)).astype(np.float32)
    return clean, clean + rng.normal(0, 0.4, clean.shape).astype(np.float32)


def train(rng: np.random.Generator) -> tuple[Any, Any]:
    """An LSTM, and the linear layer that reads the clean signal from it."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # on a busy machine, threads would mostly wait for each other
    lstm, head = torch.nn.LSTM(1, CELLS), torch.nn.Linear(CELLS, 1)
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], lr=0.01)
    for _ in range(300):
        clean, noisy = map(torch.from_numpy, tones(rng, steps=100, batch=16))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(lstm(noisy)[0]), clean).backward()
        optimizer.step()
    return lstm.requires_grad_(False), head.requires_grad_(False)


def stream(client: Client, signal: Array, chunk: int, device: str) -> Iterator[Array]:
    """The LSTM's output for one chunk after another, in real units."""
    state = cell = None  # at first, the zeros that the group holds
    for start in range(0, len(signal), chunk):
        results = client.qlstm(
            signal[start : start + chunk],
            weights="denoiser",
            output_state_in=state,
            cell_state_in=cell,
            device=device,
        )
        state, cell = results["output_state_out"], results["cell_state_out"]
        yield results["output"].dequantize()


def relative_error(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = command_line(__doc__)
    options = parser.parse_args()

    with connected(options.url) as client:
        announce("Training a small LSTM")
        rng = np.random.default_rng(0)
        lstm, head = train(rng)
        group = convert_lstm(lstm.state_dict(), calibration=tones(rng, steps=1000, batch=16)[1])
        clean, noisy = tones(rng, steps=10_000, batch=1)
        client.weights.put("denoiser", group)
        served = np.concatenate(list(stream(client, noisy, 160, options.device)))
        [at_once] = stream(client, noisy, len(noisy), options.device)

    exact = lstm(torch.from_numpy(noisy))[0].numpy()
    print(f"{len(noisy)} steps in chunks of 160 equal one call: {np.array_equal(served, at_once)}")
    print("RMS error against the float LSTM's output:")
    for name, part in (("first", slice(1000)), ("last", slice(-1000, None))):
        print(f"  {name} 1000 steps: {relative_error(served[part], exact[part]):.2%}")
    print("Signal to noise:")
    for name, signal in (
        ("input", noisy),
        ("float LSTM", head(torch.from_numpy(exact)).numpy()),
        ("integer LSTM", head(torch.from_numpy(served)).numpy()),
    ):
        print(f"  {name}: {-20 * np.log10(relative_error(signal, clean)):.2f} dB")


if __name__ == "__main__":
    main()
