"""How fast training runs, and how much of the work is useful."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.devices import memory_in_use
from accel_trainer.distributed import main_logger
from accel_trainer.integrations.flops import flops_per_token
from accel_trainer.parallel.layout import Layout
from accel_trainer.tracking.peaks import peak_flops

logger = main_logger(__name__)

_PADDING_WORTH_A_HINT = 0.25


class Throughput:
    NAMES = frozenset({"samples_per_s", "tokens_per_s", "padding_share", "data_wait_share", "memory_gb", "mfu"})

    def __init__(self, device: torch.device, layout: Layout) -> None:
        self._device, self._layout = device, layout
        self._config = TrainerConfig()
        self._model: nn.Module | None = None
        self._peak_flops: float | None = None
        self._total_real = self._total_padded = 0
        self._has_hinted = False
        self.restart()

    def start(self, config: TrainerConfig, model: nn.Module, precision: str) -> None:
        self._config, self._model = config, model
        self._peak_flops = peak_flops(self._device, precision)
        if self._peak_flops is None and config.log.flops_per_token is not None:
            logger.info("mfu is not logged, since the peak FLOP/s of this device are not known.")
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()
        self.samples = 0  # over all processes; the other counters are this process's
        self.real_tokens = self.padded_tokens = 0
        self.seconds_waited = 0.0

    def add(self, samples: int, real_tokens: int, padded_tokens: int) -> None:
        self.samples += samples
        self.real_tokens += real_tokens
        self.padded_tokens += padded_tokens

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside this block, such as an evaluation's, is not training time. Blocks may be nested."""
        elapsed = time.perf_counter() - self._since
        try:
            yield
        finally:
            self._since = time.perf_counter() - elapsed

    def take(self) -> dict[str, float]:
        """The figures since the last call. Every process calls this."""
        seconds, samples = time.perf_counter() - self._since, self.samples
        own = (self.real_tokens, self.padded_tokens, self.seconds_waited, memory_in_use(self._device))
        real, padded, waited, memory = zip(*self._layout.all_gather(own), strict=True)
        self.restart()
        if not samples:
            return {}
        figures = {"samples_per_s": samples / seconds}
        if sum(padded):
            figures |= {"tokens_per_s": sum(real) / seconds, "padding_share": 1 - sum(real) / sum(padded)}
            figures |= self._utilization(figures["tokens_per_s"], sum(real) / samples)
            self._hint_at_padding(sum(real), sum(padded))
        return figures | {"data_wait_share": max(waited) / seconds, "memory_gb": max(memory) / 1e9}

    def _utilization(self, tokens_per_s: float, mean_length: float) -> dict[str, float]:
        if self._peak_flops is None or self._model is None:
            return {}
        flops = self._config.log.flops_per_token or flops_per_token(self._model, mean_length)
        return {} if flops is None else {"mfu": flops * tokens_per_s / (self._peak_flops * self._layout.data_size)}

    def _hint_at_padding(self, real: int, padded: int) -> None:
        self._total_real, self._total_padded = self._total_real + real, self._total_padded + padded
        share = 1 - self._total_real / self._total_padded
        if share > _PADDING_WORTH_A_HINT and not self._has_hinted and not self._config.data.pack:
            self._has_hinted = True
            data = self._config.data
            is_grouped = data.batch_tokens or data.micro_batch_tokens
            other = "a collator that pads only to the longest sample" if is_grouped else "data.micro_batch_tokens"
            logger.info(
                "%.0f%% of the tokens so far were padding. data.pack=true skips it in language models, with the same "
                "gradient; for other models, %s reduces it.",
                100 * share,
                other,
            )
