"""The reference for answers: the model as its card says to run it, with none of telecine's code.

It runs in a child process, where torchcodec, the processor's own decoder, can find FFmpeg.
"""

import copy
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.ffmpeg_libraries import torchcodec_environment
from tests.support.disk_cache import cached_folder, model_identity


def reference_answers(model, cases):
    """Returns the answer to each case, from the disk cache if it is there.

    A case has `messages`, `choices` or `max_tokens`, and maybe processor `options`.
    """

    def write(folder):
        job = json.dumps({"model": str(model), "cases": cases}, default=str)
        command = [sys.executable, "-m", __name__, folder / "answers.json"]
        with torchcodec_environment() as env:
            subprocess.run(command, input=job, env=env, text=True, check=True)

    inputs = [Path(__file__), model_identity(model), _with_paths(cases)]
    return json.loads((cached_folder("reference", inputs, write) / "answers.json").read_text())


def _with_paths(cases):
    """Copies the cases with each media file as a `Path`, so that the cache goes by its bytes."""
    cases = copy.deepcopy(cases)
    for case in cases:
        for message in case["messages"]:
            for part in message["content"]:
                if "path" in part:
                    part["path"] = Path(part["path"])
    return cases


def _answer(processor, model, messages, choices=(), max_tokens=0, options=None, template=None):
    """The prompt's token ids, with the greedy answer or the probability of each choice."""
    import torch

    inputs = processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **({"processor_kwargs": options} if options else {}),
        **template or {},
    )
    result = {"token_ids": inputs["input_ids"][0].tolist()}
    if max_tokens:
        generated = model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        new = generated.sequences[0, len(result["token_ids"]) :]
        result["text"] = processor.decode(new, skip_special_tokens=True).lstrip()
        likeliest = torch.cat(generated.logits).log_softmax(-1).topk(50)
        result["likeliest"] = [
            list(zip(ids, values, strict=True))
            for ids, values in zip(
                likeliest.indices.tolist(), likeliest.values.tolist(), strict=True
            )
        ]
    if choices:
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        first = output.logits[0, -1].softmax(-1)
        (space,) = processor.tokenizer.encode(" ")
        following = model(torch.tensor([[space]]), past_key_values=output.past_key_values)
        after_space = following.logits[0, -1].softmax(-1)

        def probability_of_start(text):
            ids = processor.tokenizer.encode(text)
            return float(first[space] * after_space[ids[1]] if ids[0] == space else first[ids[0]])

        masses = [
            probability_of_start(choice) + probability_of_start(" " + choice) for choice in choices
        ]
        result["probabilities"] = {
            choice: mass / sum(masses) for choice, mass in zip(choices, masses, strict=True)
        }
    return result


def _use_the_papers_positions(model):
    """In Qwen2.5-VL's paper, and in vLLM, text starts one past the largest position before it.

    transformers 5 counts only a video's height and width for that, and not its time.
    """
    original = model.get_rope_index

    def get_rope_index(input_ids, mm_token_type_ids, **others):
        positions, _ = original(input_ids, mm_token_type_ids, **others)
        for start in (mm_token_type_ids[0].diff() == -2).nonzero()[:, 0] + 1:
            positions[..., start:] += positions[..., :start].max() + 1 - positions[0, 0, start]
        return positions, (positions.max() + 1 - input_ids.shape[1]).view(1, 1)

    model.get_rope_index = get_rope_index


def _remember_outputs(tower):
    """Several cases show the same video, and SmolVLM's tower is most of their time."""
    forward, seen = tower.forward, []

    def forward_once(pixel_values, **others):
        for pixels, output in seen:
            if pixels.equal(pixel_values):
                return output
        seen.append((pixel_values, forward(pixel_values, **others)))
        return seen[-1][1]

    tower.forward = forward_once


if __name__ == "__main__":
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

    job = json.load(sys.stdin)
    processor = AutoProcessor.from_pretrained(job["model"])
    loader = (
        AutoModelForImageTextToText if hasattr(processor, "tokenizer") else AutoModelForCausalLM
    )
    model = loader.from_pretrained(job["model"], dtype=torch.float32)
    if model.config.model_type == "qwen2_5_vl":
        _use_the_papers_positions(model.model)
    if model.config.model_type == "smolvlm":
        _remember_outputs(model.model.vision_model)
    with torch.inference_mode():
        answers = [_answer(processor, model, **case) for case in job["cases"]]
    Path(sys.argv[1]).write_text(json.dumps(answers))
