"""The reference for answers: the model as its card says to run it, with none of telecine's code.

It runs in a child process, where torchcodec, the processor's own decoder, can find FFmpeg.
"""

import json
import subprocess
import sys

from benchmarks.ffmpeg_libraries import torchcodec_environment


def reference_answers(model, cases):
    """Each case has `messages`, and `choices` or `max_tokens`."""
    with torchcodec_environment() as env:
        job = json.dumps({"model": str(model), "cases": cases}, default=str)
        command = [sys.executable, "-m", __name__]
        run = subprocess.run(command, input=job, env=env, stdout=subprocess.PIPE, text=True)
    run.check_returncode()
    return json.loads(run.stdout.splitlines()[-1])


def _answer(processor, model, messages, choices=(), max_tokens=0):
    import torch

    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    result = {"token_ids": inputs["input_ids"][0].tolist()}
    if max_tokens:
        tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        new = tokens[0, len(result["token_ids"]) :]
        result["text"] = processor.decode(new, skip_special_tokens=True).lstrip()
    if choices:
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        first = output.logits[0, -1].softmax(-1)
        (space,) = processor.tokenizer.encode(" ")
        following = model(torch.tensor([[space]]), past_key_values=output.past_key_values)
        after_space = following.logits[0, -1].softmax(-1)

        def start(text):
            ids = processor.tokenizer.encode(text)
            return float(first[space] * after_space[ids[1]] if ids[0] == space else first[ids[0]])

        masses = [start(choice) + start(" " + choice) for choice in choices]
        result["probabilities"] = {
            choice: mass / sum(masses) for choice, mass in zip(choices, masses, strict=True)
        }
    return result


if __name__ == "__main__":
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    job = json.load(sys.stdin)
    processor = AutoProcessor.from_pretrained(job["model"])
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32)
    with torch.inference_mode():
        print(json.dumps([_answer(processor, model, **case) for case in job["cases"]]))
