"""Callbacks that the benchmarks add to a run."""

import json
import os
import re
import shutil
import time
from collections import Counter

import numpy as np
from lightning import Callback
from torch.profiler import profile

from fieldguide.files import get_cache_root


class QuitAtFirstStep(Callback):
    def on_train_batch_start(self, *_):
        os._exit(0)


class ClearFeatureCache(Callback):
    def on_fit_end(self, *_):
        shutil.rmtree(get_cache_root() / "features")


class EpochTimer(Callback):
    """Prints what the peers print. An epoch lasts until the next, so its checkpoint counts."""

    def __init__(self):
        self.start_times = []

    def on_train_epoch_start(self, *_):
        self.start_times.append(time.perf_counter())

    def on_fit_end(self, trainer, _task):
        seconds = np.diff([*self.start_times, time.perf_counter()]).tolist()
        print(json.dumps([seconds, float(trainer.callback_metrics["val/accuracy"])]), flush=True)
        os._exit(0)


class ProfileSecondEpoch(Callback):
    """Prints the cells of a row of `kernels.py`."""

    ARITHMETIC = re.compile(r"conv|mm$|embedding_bag")

    def on_train_epoch_start(self, trainer, _task):
        if trainer.current_epoch == 1:
            # The profiler fragments the heap, whose growth would count as the kernels' time.
            preallocated = [np.ones(2**29, np.uint8) for _ in range(4)]
            preallocated.clear()
            self.profiler = profile()
            self.profiler.start()
            self.start_time = time.perf_counter()
        elif trainer.current_epoch == 2:
            microseconds = 1e6 * (time.perf_counter() - self.start_time)
            self.profiler.stop()
            fractions = Counter()
            for event in self.profiler.key_averages():
                library, _, name = event.key.partition("::")
                if library in ("aten", "mkldnn"):
                    fractions[name] += event.self_cpu_time_total / microseconds
            arithmetic = sum(
                fractions.pop(name) for name in list(fractions) if self.ARITHMETIC.search(name)
            )
            largest = ", ".join(
                f"`{name}` {fraction:.0%}" for name, fraction in fractions.most_common(2)
            )
            totals = arithmetic, fractions.total(), 1 - arithmetic - fractions.total()
            print(*(f"{fraction:.0%}" for fraction in totals), largest, sep=" | ", flush=True)
            os._exit(0)
