"""The class that vLLM runs as its worker. It installs telecine's model subclass and sampler."""

import logging
import multiprocessing
import os
import threading
from typing import Any

from vllm.platforms import current_platform

from telecine_server.engine.heartbeat import Heartbeat
from telecine_server.engine.vllm import internals
from telecine_server.engine.vllm.compile_watch import beat_while_compiling
from telecine_server.engine.vllm.model import SharedTokensMixin, with_shared_tokens
from telecine_server.engine.vllm.worker_protocol import (
    HEARTBEAT_VARIABLE,
    SHARED_TOKENS,
    wants_kernels,
)
from telecine_server.logs import log_to_stderr

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

log = logging.getLogger(__name__)


class TelecineWorker(Worker):  # type: ignore[misc]
    """vLLM's worker for this platform, which also reports its progress."""

    def init_device(self) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        log_to_stderr()
        self._heartbeat = Heartbeat.open(os.environ.get(HEARTBEAT_VARIABLE, ""))
        if current_platform.is_cpu():
            internals.disable_triton_top_k_top_p()
        super().init_device()

    def load_model(self, **options: Any) -> None:
        self._log_step("is loading the weights")
        takes_shared_tokens = self.vllm_config.additional_config[SHARED_TOKENS]
        if takes_shared_tokens:
            internals.replace_model_class(self.vllm_config, with_shared_tokens)
        super().load_model(**options)
        if takes_shared_tokens and not isinstance(self.get_model(), SharedTokensMixin):
            raise internals.MissingInternal("model loader that uses the class in ModelRegistry")

    def determine_available_memory(self) -> Any:
        if self.model_config.enforce_eager:
            self._log_step("is sizing the KV cache")
        else:
            self._log_step("is compiling, which takes minutes the first time")
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        self._log_step("is warming up its kernels")
        times = super().compile_or_warm_up_model()
        if wants_kernels(self.vllm_config):
            from telecine_server.engine.vllm.sampler import install_sampler

            install_sampler(self.model_runner)
        if self.model_config.enforce_eager:
            self._heartbeat.beat_after_layers(self.get_model())
        beat_while_compiling(self._heartbeat)
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self._heartbeat.beat()
        return super().execute_model(scheduler_output)

    def barrier(self) -> None:
        """Does nothing. When a call to it returns, the engine has handled all earlier messages."""

    def _log_step(self, step: str) -> None:
        if self.rank == 0:
            log.info("vLLM %s", step)


def _exit_with_parent() -> None:
    """Ends this process with its parent. It would otherwise outlive a kill, and hold the GPU."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
