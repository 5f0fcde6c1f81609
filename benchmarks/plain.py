"""The plain schedule: stock transformers, one sequence at a time, every pass on every response.

It is the learner benchmark's baseline and the tests' oracle, so it shares no maths with flowbal. The losses are
written out from their equations, for the default constants.
"""

import statistics
from dataclasses import dataclass, field

import torch

ETA_A, GAIN_CLIP = 15, 4


@dataclass
class Plain:
    """`form` is flowbalance, flowbalance_released, flowbalance_paper, grpo, rlsd, opsd or flowrl."""

    form: str
    policy: object
    reference: object
    teacher: object
    log_z_head: object = None
    temperature: float = 1.0
    top_k: int = 100
    kl_cap: float = 0.06
    every_pass: bool = False  # as FlowBalance's authors do: old, reference twice and hindsight, needed or not
    scored: dict = field(default_factory=dict)

    def run(self, model, prefix, response):
        """Log-probs of the whole vocabulary at the response's positions, and the prefix's mean hidden state."""
        tokens = torch.tensor([[*prefix, *response.tokens]], device=model.device)
        output = model(
            tokens, logits_to_keep=len(response.tokens) + 1, output_hidden_states=self.form == "flowrl", use_cache=False
        )
        logprobs = (output.logits[0, :-1].float() / self.temperature).log_softmax(-1)
        return logprobs, output.hidden_states and output.hidden_states[-1][0, : len(prefix)].mean(0)

    def logprobs(self, model, prefix, response):
        return pick(self.run(model, prefix, response)[0], response)

    @torch.no_grad()
    def score(self, groups):
        """Before the step's first update."""
        for group in groups:
            for i, response in enumerate(group.responses):
                prefix = group.prompt if response.context is None else group.hindsight_prompts[response.context]
                if self.every_pass:
                    self.logprobs(self.reference, group.prompt, response)
                old = self.logprobs(self.policy, group.prompt, response)
                reference = self.logprobs(self.reference, group.prompt, response)
                teacher = self.run(self.teacher, prefix, response)[0]
                teacher = teacher if self.form == "opsd" else pick(teacher, response)
                self.scored[group.index, i] = old, reference, teacher

    def backward(self, groups, step=1, on_policy=True):
        """Leaves one update's gradient in the policy, and returns its loss."""
        if self.form.startswith("flowbalance"):
            plans = {group.index: self.flow_plan(group) for group in groups}
            divisor = sum(map(len, plans.values()))
        elif self.form == "flowrl":
            divisor = sum(len(group.responses) for group in groups)
        else:
            counted = [r for g in groups for r in g.responses if self.form != "opsd" or r.context is not None]
            divisor = sum(len(response.tokens) for response in counted)
        total = 0.0
        for group in groups:
            for i, response in enumerate(group.responses):
                everything, prompt_state = self.run(self.policy, group.prompt, response)
                current = pick(everything, response)
                _, reference, teacher = self.scored[group.index, i]
                old = current.detach() if on_policy else sampled(response, current)
                advantage = advantages(group)[i]
                if self.form.startswith("flowbalance"):
                    offset = plans[group.index].get(i)
                    loss = 0 * current.sum() if offset is None else (offset + self.log_ratio(current, reference)) ** 2
                    loss = loss / (2 if self.form == "flowbalance_paper" else 1)
                elif self.form == "flowrl":
                    residual = self.log_z_head(prompt_state)[0] + (current - reference).mean() - ETA_A * advantage
                    loss = (current - old).sum().exp().clamp(0.8, 1.2).detach() * residual**2
                elif self.form == "opsd":
                    loss = top_k_kl(everything, teacher, self.top_k).clamp(max=self.kl_cap).sum() * (
                        response.context is not None
                    )
                else:
                    if self.form == "rlsd" and response.context is not None:
                        lam, sign = 0.5 * max(0, 1 - step / 60), (advantage > 0) - (advantage < 0)
                        advantage = advantage * (
                            1 - lam + lam * (sign * (teacher - current.detach())).exp().clamp(0.8, 1.2)
                        )
                    loss = clipped_objective((current - old).exp(), torch.as_tensor(advantage)).sum()
                (loss / max(1, divisor)).backward()
                total += loss.item() / max(1, divisor)
        return total

    def log_ratio(self, logprobs, reference):
        return (logprobs - reference).sum() / (1 if self.form == "flowbalance_paper" else len(reference))

    @torch.no_grad()
    def flow_plan(self, group):
        """For each kept response, log Z minus its energy."""
        energy, fitted, cells = {}, {}, {}
        for i, (response, advantage) in enumerate(zip(group.responses, advantages(group), strict=True)):
            old, reference, teacher = self.scored[group.index, i]
            gain = 0 if response.context is None else (teacher - reference).clamp(-GAIN_CLIP, GAIN_CLIP).mean()
            energy[i] = ETA_A * advantage + gain * ((advantage > 0) - (advantage < 0))
            if self.form == "flowbalance_paper":
                old = self.logprobs(self.policy, group.prompt, response)
            elif not self.every_pass:
                old = sampled(response, old)
            fitted[i] = energy[i] - self.log_ratio(old, reference)
            if self.form != "flowbalance_released":
                cells.setdefault(None, []).append(i)
            elif response.context is not None:
                cells.setdefault(response.context, []).append(i)
        kept = [cell for cell in cells.values() if len(cell) > 1]
        return {i: sum(fitted[j] for j in cell) / len(cell) - energy[i] for cell in kept for i in cell}


def pick(logprobs, response):
    return logprobs.gather(1, torch.tensor(response.tokens, device=logprobs.device).long()[:, None])[:, 0]


def sampled(response, like):
    return torch.tensor(response.logprobs, device=like.device)


def advantages(group):
    rewards = [response.reward for response in group.responses]
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    return [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for reward in rewards]


def clipped_objective(ratio, advantage):
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28))
    return torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss)


def top_k_kl(student, teacher, k):
    ids = student.topk(k).indices
    p, q = (side.gather(1, ids).exp() for side in (student, teacher))
    p, q = (torch.cat([side, 1 - side.sum(1, keepdim=True)], 1) for side in (p, q))
    return (q * (q / p).log()).sum(1)
