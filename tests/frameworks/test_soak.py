"""Eight threads, evictions and interrupted compiles lose no call and leak nothing."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import mixedprec as mp


def test_soak():
    interrupt = threading.local()

    def total(x, scale):
        if interrupt.pending:
            interrupt.pending = False
            raise KeyboardInterrupt
        return (x * scale).sum(0)

    def work(seed):
        rng, answered = random.Random(seed), 0
        for _ in range(60):
            size, scale = rng.choice([1, 2, 3, 5, 9, 40]), rng.choice([1, 1, 1, 2])
            interrupt.pending = rng.random() < 0.2
            try:
                result = f(np.ones((size, 2), np.float32), scale)
            except KeyboardInterrupt:
                result = f(np.ones((size, 2), np.float32), scale)
            answered += result.tolist() == [size * scale] * 2
        return answered

    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables()), len(jax.live_arrays())

    before = live()
    f = mp.jit(total, config="OP_OUTPUTS=8,7:multiply", static_argnums=1, cache_capacity=3)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [60] * 8
    info = f.cache_info()
    assert info.hits + info.misses >= 480 and info.evictions > 0 and info.padded_calls > 0
    assert live()[0] - before[0] == info.size <= 3
    f.cache_clear()
    assert live() == before
