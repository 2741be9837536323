"""Runs in lmms-eval's environment: a JSON line in for each job, and one out with its replies.

lmms-eval's evaluator and its `huggingface` model do the work. Only their answering is timed.
"""

import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from lmms_eval.api.task import ConfigurableMessagesTask
from lmms_eval.evaluator import simple_evaluate
from lmms_eval.models.chat import huggingface
from lmms_eval.tasks import TaskManager
from transformers import AutoModelForImageTextToText

# lmms-eval 0.7.3 always falls back on AutoModel here, which has no head and cannot generate.
huggingface.AutoModel = AutoModelForImageTextToText


class VideoOnlyProcessor:
    """transformers refuses lmms-eval's empty `audios`, and for SmolVLM its flat list of videos."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)

    def __call__(self, images: Any, audios: Any, videos: list[str], **inputs: Any) -> Any:
        return self._processor(videos=[[video] for video in videos], **inputs)


class Watched(huggingface.Huggingface):
    """Notes what the model is given, which lmms-eval does not report."""

    def __init__(self, model: str, device: str) -> None:
        super().__init__(model, device=device, device_map=device)
        self.processor = VideoOnlyProcessor(self.processor)
        self.frames, self.seconds = 0, 0.0
        self.replies: list[dict[str, Any]] = []
        self._indices: list[int] = []
        self._generate, self.model.generate = self.model.generate, self._noting_generate
        # This model class ignores its own max_num_frames, and leaves the choice to the processor.
        self.processor.video_processor.sample_frames = self._spread_evenly
        self.processor.video_processor.do_sample_frames = True

    def clean(self) -> None:
        """The evaluator would unload the model after each job."""

    def _spread_evenly(self, metadata: Any, **rule: Any) -> Any:
        last, count = metadata.total_num_frames - 1, min(self.frames, metadata.total_num_frames)
        self._indices = [step * last // max(count - 1, 1) for step in range(count)]
        return np.array(self._indices)

    def _noting_generate(self, **inputs: Any) -> Any:
        made, length = self._generate(**inputs), inputs["input_ids"].shape[1]
        counts = {"prompt_tokens": length, "output_tokens": made.shape[1] - length}
        self.replies.append(counts | {"frame_indices": self._indices})
        return made

    def generate_until(self, requests: list[Any]) -> list[Any]:
        self.replies, started = [], time.perf_counter()
        results = super().generate_until(requests)
        self.seconds = time.perf_counter() - started
        for reply, result in zip(self.replies, results, strict=True):
            reply["text"] = result.text
        return results


def _task(folder: Path, job: dict[str, Any]) -> ConfigurableMessagesTask:
    DatasetDict(test=Dataset.from_list(job["questions"])).save_to_disk(folder)
    return ConfigurableMessagesTask(
        config={
            "task": "versus",
            "dataset_path": str(folder),
            "dataset_kwargs": {"load_from_disk": True},
            "test_split": "test",
            "output_type": "generate_until",
            "doc_to_visual": lambda doc: [doc["video"]],
            "doc_to_text": lambda doc: doc["prompt"],
            "doc_to_target": lambda doc: "",
            "generation_kwargs": {"max_new_tokens": job["max_tokens"], "temperature": 0},
            "metric_list": [{"metric": "exact_match"}],
        }
    )


def main(model: str, workspace: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print goes to the log.
    harness = Watched(model, "cuda" if torch.cuda.is_available() else "cpu")
    settings = {name: version(name) for name in ("lmms-eval", "torch", "transformers")}
    settings |= {"model_class": "huggingface", "dtype": str(harness.model.dtype)}
    print(json.dumps(settings), file=answers, flush=True)
    no_tasks = TaskManager(include_defaults=False)
    for number, job in enumerate(map(json.loads, sys.stdin)):
        harness.frames = job["frames"]
        task = _task(Path(workspace, f"questions-{number}"), job)
        simple_evaluate(harness, tasks=[task], task_manager=no_tasks, bootstrap_iters=0)
        result = {"seconds": harness.seconds, "replies": harness.replies}
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
