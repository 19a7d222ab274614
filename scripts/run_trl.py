"""One run of TRL's GRPOTrainer for benchmark.py: run_trl.py WORKLOAD STEPS SEED MICRO_BATCH FOLDER."""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from datasets import Dataset
from grpo_workloads import KL_COEF, LR, SAMPLES, WORKLOADS, variety
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

ON_GPU = torch.cuda.is_available()
steps = []


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.time()


def timed(phase, function):
    def call(*args, **kwargs):
        begin, result = now(), function(*args, **kwargs)
        steps[-1]["phases"][phase] += now() - begin
        return result

    return call


class Clock(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        steps.append({"begin": now(), "tokens": 0, "phases": defaultdict(float)})

    def on_step_end(self, *args, **kwargs):
        steps[-1]["end"] = now()


def reward_for(workload):
    if workload.classifier:
        tokenizer = AutoTokenizer.from_pretrained(workload.classifier)
        model = AutoModelForSequenceClassification.from_pretrained(workload.classifier).to("cuda" if ON_GPU else "cpu")

    @torch.no_grad()
    def reward(prompts, completions, completion_ids, **_):
        steps[-1]["tokens"] += sum(map(len, completion_ids))
        if not workload.classifier:
            return variety(completion_ids)
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        return model(**inputs).logits.softmax(-1)[:, 1].tolist()

    return reward


def main(name, count, seed, micro_batch, folder):
    workload = WORKLOADS[name]
    rows = [{"prompt": prompt} for prompt in workload.prompts(int(count))]
    train(workload, workload.model, rows, count, seed, micro_batch, folder)


def train(workload, model, rows, count, seed, micro_batch, folder, processor=None, **more_settings):
    settings = GRPOConfig(
        output_dir=folder,
        max_steps=int(count),
        seed=int(seed),
        learning_rate=LR,
        lr_scheduler_type="constant",
        beta=KL_COEF,
        num_generations=SAMPLES,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=workload.prompts_per_step * SAMPLES // int(micro_batch),
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        gradient_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **more_settings,
    )
    trainer = GRPOTrainer(
        model,
        timed("reward", reward_for(workload)),
        settings,
        Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[Clock()],
    )
    trainer._generate = timed("generate", trainer._generate)
    trainer._generate_and_score_completions = timed("rollout", trainer._generate_and_score_completions)
    trainer.train()
    Path(folder, "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
