"""A judge model as a role of your own: the reward is how much likelier it is to say "Yes" than "No"."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import chatflow as cf
from chatflow import losses, ops


class Judge(cf.Role):
    def setup(self):
        source = {"pretrained_model_name_or_path": self.config.path, "revision": self.config.revision}
        self.tokenizer = AutoTokenizer.from_pretrained(**source)
        self.model = AutoModelForCausalLM.from_pretrained(**source, dtype=torch.float32).to(self.mesh.device)
        self.answers = [self.encode(word)[0] for word in ("Yes", "No")]
        chat = [{"role": "user", "content": "MESSAGE"}]
        markup = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        self.before, self.after = map(self.encode, markup.split("MESSAGE"))

    def encode(self, text, **options):
        return self.tokenizer.encode(text, add_special_tokens=False, **options)

    @cf.method
    def score(self, seqs):
        return [self.ask(prompt + text) for prompt, text in zip(seqs.prompt, seqs.text, strict=True)]

    @torch.no_grad()
    def ask(self, text):
        message = f'"{text}"\n\n{self.config.params["question"]} Answer Yes or No.'
        # A completion that spells a control token gives characters, so that it cannot write the judge's answer.
        ids = self.before + self.encode(message, split_special_tokens=True) + self.after
        logits = self.model(torch.tensor([ids], device=self.mesh.device), logits_to_keep=1).logits[0, -1]
        return logits[self.answers].softmax(-1)[0].item()


def compute_flow(models, batch, *, samples_per_prompt: int = 8):
    seqs = models.actor.generate(batch, n=samples_per_prompt)
    advantages = ops.group_advantages(models.judge.score(seqs))
    models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs)
