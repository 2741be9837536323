"""vLLM's worker for this platform, with telecine's sampler put into its model runner."""

from typing import Any

from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class TelecineWorker(Worker):  # type: ignore[misc]
    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        # Only this runner has a seam before the LM head. vLLM uses it wherever Triton runs.
        if self.use_v2_model_runner:
            from telecine_server.engine.vllm.sampler import install_sampler

            install_sampler(self.model_runner)
        return times
