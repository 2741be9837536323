"""Times answers about three videos of Video-MME's mean lengths, beside transformers and vLLM.

Every system gets the same frames, questions and answer length. Loading the model is not timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.ffmpeg_libraries import torchcodec_environment
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine import Client, Message, Query, Video
from telecine.cli.demo import MODEL
from telecine.demo.local_server import local_server

OPTIONS = "\nA. A person.\nB. An animal.\nC. A machine.\nD. A pattern.\nThe best answer is:"
QUESTIONS = [f"What is shown at the {when}?{OPTIONS}" for when in ("start", "middle", "end")]

# The frames of each path; and what gives the first token of the answer to each question.
Clips = dict[str, list[int]]
Answerer = Callable[[str, list[int]], list[str]]


def _telecine(model: str, videos: list[Path], frames: int) -> tuple[dict[str, Any], Clips]:
    queries = [
        Query([Message([Video(path, frames), question])], max_tokens=1)
        for path in videos
        for question in QUESTIONS
    ]
    figures = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in "telecine", "telecine, after a restart":
            with (
                local_server(model, "--cache-dir", cache) as server,
                Client(server.address) as client,
            ):
                client.ask("Hello", max_tokens=1)
                started = time.perf_counter()
                results = sorted(client.evaluate(queries), key=lambda result: result.index)
                seconds = time.perf_counter() - started
                clips = {str(v): client.plan(Video(v, frames)).frame_indices for v in videos}
            answers = [result.answer for result in results if result.answer]
            stages = {
                stage: round(sum(a.receipt.stage_seconds.get(stage, 0) for a in answers), 2)
                for stage in ("decode", "pixels", "encode")
            }
            figures[name] = {"seconds": seconds, "answers": [a.text for a in answers], **stages}
    return figures, clips


def _decode(path: str, indices: list[int]) -> tuple[Any, Any]:
    from torchcodec.decoders import VideoDecoder
    from transformers.video_utils import VideoMetadata

    decoder = VideoDecoder(path, num_ffmpeg_threads=0)
    about = decoder.metadata
    metadata = VideoMetadata(
        len(decoder), about.average_fps, duration=about.duration_seconds, frames_indices=indices
    )
    return decoder.get_frames_at(indices).data, metadata


def _chat(processor: Any, question: str) -> Any:
    content = [{"type": "video"}, {"type": "text", "text": question}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )


def _transformers(name: str, processor: Any) -> Answerer:
    """As the model card and evaluation harnesses do it: each question by itself, in bfloat16."""
    import torch
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def answer(path: str, indices: list[int], question: str) -> str:
        frames, metadata = _decode(path, indices)
        inputs = processor(
            text=[_chat(processor, question)],
            videos=[[frames]],
            video_metadata=[metadata],
            return_tensors="pt",
        ).to(model.device)
        return str(processor.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))

    return lambda path, indices: [answer(path, indices, question) for question in QUESTIONS]


def _vllm(name: str, processor: Any) -> Answerer:
    """vLLM takes no video for SmolVLM, so: one decode, frames as images, and its prefix cache."""
    import torch

    from telecine_server.engine.vllm.environment import prepare_environment

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    prepare_environment(device)
    from vllm import LLM, SamplingParams

    whole = {"do_image_splitting": False}
    llm = LLM(name, dtype="bfloat16", enforce_eager=device.type == "cpu", mm_processor_kwargs=whole)
    one_token = SamplingParams(max_tokens=1, temperature=0)
    llm.generate("Hello", one_token, use_tqdm=False)
    one_image = processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)

    def answer(path: str, indices: list[int]) -> list[str]:
        frames, metadata = _decode(path, indices)
        inputs = {"pixel_values": frames[None], "video_metadata": [metadata]}
        video = processor.replace_video_token(inputs, 0).replace(one_image, "<image>")
        images = {
            "multi_modal_data": {"image": list(frames.permute(0, 2, 3, 1).numpy())},
            "multi_modal_uuids": {"image": [f"{path}:{index}" for index in indices]},
        }
        prompts = [
            {"prompt": _chat(processor, question).replace("<video>", video), **images}
            for question in QUESTIONS
        ]
        return [out.outputs[0].text for out in llm.generate(prompts, one_token, use_tqdm=False)]

    return answer


PEERS = {"transformers": _transformers, "vllm": _vllm}


def _run_peer(peer: str, model: str, clips: Clips) -> dict[str, Any]:
    from transformers import AutoProcessor

    answer = PEERS[peer](model, AutoProcessor.from_pretrained(model))
    started = time.perf_counter()
    answers = [text.strip() for clip in clips.items() for text in answer(*clip)]
    return {"seconds": time.perf_counter() - started, "answers": answers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--footage", type=Path, help="a video to loop, in place of drawn texture")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        print(json.dumps(_run_peer(*json.loads(args.peer))))
        return
    videos = [make_video(FOLDER, seconds, args.footage) for seconds in SECONDS.values()]
    figures, clips = _telecine(args.model, videos, args.frames)
    with torchcodec_environment() as env:
        for peer in PEERS:
            job = json.dumps([peer, args.model, clips])
            command = [sys.executable, "-m", "benchmarks.serving", "--peer", job]
            figures[peer] = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    for name, figure in figures.items():
        print(json.dumps({"system": name, **figure, "seconds": round(figure["seconds"], 2)}))


if __name__ == "__main__":
    main()
