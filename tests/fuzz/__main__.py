"""python -m tests.fuzz TARGET CORPUS [libFuzzer's flags]: runs atheris until it finds a fault.

TARGET is json, multipart, npy, safetensors, v2, onnx, tflite, texts or all. CORPUS is a folder that
keeps what reached new code. In its place, the file that a fault left behind repeats that fault.
"""

import gc
import logging
import random
import sys
from pathlib import Path
from types import FunctionType

import atheris

import gemmserve.engine.importers.onnx  # noqa: F401  (the application loads it late)
from tests.fuzz.mutations import Mutator
from tests.fuzz.seeds import SEEDS, UPLOADS
from tests.fuzz.subject import Request, subject

_LONGEST = 1 << 15


def mutate(data, longest, seed):
    rng = random.Random(seed)
    mutator = Mutator(rng, lambda part: atheris.Mutate(part or b"0", len(part) + 32))
    request = Request.load(data) if data.startswith(b"[") else rng.choice(seeds)
    mutated = mutator.request(request).dump()
    return mutated if len(mutated) <= longest else data


# Not instrument_imports, which cannot see through the loader of an editable install.
for function in gc.get_objects():
    if type(function) is FunctionType and "/gemmserve/" in function.__code__.co_filename:
        atheris.instrument_func(function)
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
program, target, corpus, *flags = sys.argv
seeds = [seed for some in SEEDS.values() for seed in some] if target == "all" else SEEDS[target]
if not Path(corpus).is_file():
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(corpus, f"seed-{number}").write_bytes(seed.dump())
with subject(UPLOADS, threads=2) as app:
    atheris.Setup(
        [program, f"-max_len={_LONGEST}", "-rss_limit_mb=1024", "-timeout=300", *flags, corpus],
        lambda data: data.startswith(b"[") and app.attempt(Request.load(data)) and None,
        custom_mutator=mutate,
    )
    atheris.Fuzz()
