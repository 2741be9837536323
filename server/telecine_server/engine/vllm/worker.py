"""vLLM's worker for this platform, with telecine's visual tokens and sampler put into it."""

import logging
import multiprocessing
import os
import threading
from typing import Any

from vllm.platforms import current_platform

from telecine_server.engine.vllm.model_hooks import take_shared_tokens
from telecine_server.engine.vllm.worker_protocol import SHARED_TOKENS, wants_kernels
from telecine_server.logs import log_to_stderr

if current_platform.is_cpu():
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker

    topk_topp_sampler.HAS_TRITON = False  # Its kernel fails under Triton's interpreter.
else:
    from vllm.v1.worker.gpu_worker import Worker

log = logging.getLogger(__name__)


class TelecineWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        log_to_stderr()
        super().init_device()

    def load_model(self, **options: Any) -> None:
        self._report("is loading the weights")
        super().load_model(**options)
        if self.vllm_config.additional_config[SHARED_TOKENS]:
            take_shared_tokens(self.get_model(), self.device, self.vllm_config)

    def determine_available_memory(self) -> Any:
        compiles = not self.model_config.enforce_eager
        self._report(
            "is compiling, which takes minutes the first time"
            if compiles
            else "is sizing the KV cache"
        )
        return super().determine_available_memory()

    def answer(self) -> None:
        """Once a call to this returns, all that was sent to the engine before it has been seen."""

    def compile_or_warm_up_model(self) -> Any:
        self._report("is warming up its kernels")
        times = super().compile_or_warm_up_model()
        if wants_kernels(self.vllm_config):
            from telecine_server.engine.vllm.sampler import install_sampler

            install_sampler(self.model_runner)
        return times

    def _report(self, step: str) -> None:
        if self.rank == 0:
            log.info("vLLM %s", step)


def _exit_with_parent() -> None:
    """vLLM's engine would outlive a killed server, and keep the GPU's memory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
