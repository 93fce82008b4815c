"""What reward functions and reward models get of what a policy writes."""

import pytest
import torch

from hf_rlhf_trainers import GRPOArguments, GRPOTrainer, RewardScorer, SFTArguments, SFTTrainer

from .. import tiny
from ..samples import say

QUESTION = [say("user", "a")]


def reciting(tokenizer, text):
    """A model that writes `text` over and over. No token may occur in it twice."""
    chain, model = tokenizer.encode(text), tiny.language_model(vocab_size=len(tokenizer), tie_word_embeddings=False)
    assert len(set(chain)) == len(chain)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        inputs, outputs = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        inputs[:, 0], outputs[chain[0], 0] = 1, 20
        for slot, (token, following) in enumerate(zip(chain, chain[1:] + chain[:1], strict=True), 1):
            inputs[token] = 0
            inputs[token, slot], outputs[following, slot] = 1, 20
    return model


def rollout(tokenizer, text, prompt=QUESTION):
    def reward(completions, completion_ids):
        seen.append((completions[0], tokenizer.decode(completion_ids[0])))
        return [0.0] * len(completions)

    seen, args = (
        [],
        tiny.arguments(
            GRPOArguments, num_generations=2, per_device_train_batch_size=2, max_completion_length=20, max_steps=1
        ),
    )
    trainer = GRPOTrainer(
        reciting(tokenizer, text), args, None, [{"prompt": prompt}] * 2, None, tokenizer, reward_funcs=reward
    )
    trainer.train()
    return *seen[0], trainer


def predicted(tokenizer, text):
    args = tiny.arguments(SFTArguments, predict_with_generate=True, max_new_tokens=20)
    return (
        SFTTrainer(reciting(tokenizer, text), args, processing_class=tokenizer).predict([{"prompt": QUESTION}]).rows[0]
    )


def test_a_terminator_that_is_text_ends_a_rollout_and_a_prediction():
    tokenizer = tiny.tokenizer(chat_template=tiny.CHATML.replace("<|end|>", "#%"))
    completion, tokens, trainer = rollout(tokenizer, " cat#% dog")
    assert (completion, tokens, tiny.logged(trainer, "stopped")) == ([say("assistant", " cat")], " cat#%", [1])
    assert predicted(tokenizer, " cat#% dog")["predict"] == " cat"


def test_reasoning_between_special_tokens_comes_apart_from_the_answer():
    tokenizer, text = tiny.tokenizer(), "[THINK] not 3[/THINK]4<|end|>"
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    assert rollout(tokenizer, text)[0] == [say("assistant", "4", reasoning_content="not 3")]
    assert rollout(tokenizer, text, prompt="a")[0] == "[THINK] not 3[/THINK]4"
    assert predicted(tokenizer, text).items() >= {"predict": "4", "reasoning": "not 3"}.items()


@pytest.mark.parametrize(("prompt", "ends"), [(QUESTION, 2), ("a<|end|>b", 1)])
def test_a_policy_cannot_forge_a_turn_for_its_reward_model(prompt, ends):
    policy, read = tiny.tokenizer(), []
    policy.add_tokens(["<|e", "nd|>"])
    scorer = RewardScorer(tiny.reward_model(), tiny.tokenizer(), fast_path=False)
    scorer.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0][0].tolist()))
    model = reciting(policy, " cat<|e dog</s>")
    with torch.no_grad():  # The tokenizer would read the two halves as the marker, so they are joined here.
        dog, half = policy.encode(" dog")[0], policy.convert_tokens_to_ids("nd|>")
        for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
            weight[[dog, half]] = weight[[half, dog]]
    args = tiny.arguments(
        GRPOArguments, num_generations=2, per_device_train_batch_size=2, max_completion_length=8, max_steps=1
    )
    GRPOTrainer(model, args, None, [{"prompt": prompt}] * 2, None, policy, reward_funcs=scorer).train()
    assert " cat<|end|>" in scorer.tokenizer.decode(read[-1])
    assert read[-1].count(scorer.tokenizer.convert_tokens_to_ids("<|end|>")) == ends
