"""`ILQLTrainer` and the models with ILQL heads."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithILQLHeads,
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithILQLHeads,
    CriticModel,
    DataError,
    RewardScorer,
    RewardTrainer,
)
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.models.heads.ilql import ILQLHeads

from .. import tiny
from ..online import EPISODES, base, ilql

Causal, Seq2Seq = AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads
IDS = torch.tensor([[5, 6, 7]])
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, tiny.WORDS, strict=False)]
DIALOGUES = [{"messages": TURNS, "reward": 2.0}, {"messages": TURNS[:2], "reward": -1.0}]


def with_distinct_targets(model):
    for weight in model.ilql_heads.target_q_heads.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def last_hidden_state(model, **inputs):
    output = model.pretrained_model(**inputs, output_hidden_states=True)
    return output.logits[0], (output.get("decoder_hidden_states") or output.hidden_states)[-1][0]


def naive_losses(model, row, args):
    """Each action's loss, from all of one row's logits and Q values."""
    ids, labels = torch.tensor([row["input_ids"]]), row["labels"]
    if model.config.is_encoder_decoder:
        logits, states = last_hidden_state(
            model, input_ids=ids, decoder_input_ids=torch.tensor([[tiny.PAD, *labels[:-1]]])
        )
    else:
        (logits, states), labels = last_hidden_state(model, input_ids=ids), labels[1:]
    heads, places = model.ilql_heads, [place for place, label in enumerate(labels) if label != -100]
    for place, following in zip(places, [*places[1:], None], strict=True):
        state, action = states[place][None], torch.tensor([labels[place]])
        value, qs = heads.v_head(state)[0, 0], [head(state) for head in heads.q_heads]
        target = min(head(state)[0, action].item() for head in heads.target_q_heads)
        goal = row["reward"] if following is None else args.gamma * heads.v_head(states[following]).item()
        loss = sum((q[0, action[0]] - goal) ** 2 + args.cql_coef * cross_entropy(q, action) for q in qs)
        loss = loss + (args.tau if target > value else 1 - args.tau) * (target - value) ** 2
        yield loss + args.awac_coef * (args.awac_beta * (target - value.detach())).exp() * cross_entropy(
            logits[place][None], action
        )


@pytest.mark.parametrize("two_qs", [True, False])
@pytest.mark.parametrize("kind", ["llama", "opt", "qwen3_5_text", "bloom", "t5"])
def test_a_step_equals_ilql_written_out_one_action_at_a_time(kind, two_qs):
    model = with_distinct_targets((Seq2Seq if kind == "t5" else Causal).from_pretrained(base(kind), two_qs=two_qs))
    before, recorder = copy.deepcopy(model), tiny.GradientRecorder()
    settings = {"gamma": 0.9, "tau": 0.8, "cql_coef": 0.3, "awac_coef": 0.6, "awac_beta": 0.5, "max_grad_norm": 0.0}
    options = {"train_dataset": EPISODES[:3] + DIALOGUES, "callbacks": [recorder]}
    (trainer := ilql(model, options, per_device_train_batch_size=5, max_steps=1, **settings)).train()

    loss = torch.stack(
        [each for row in trainer.train_dataset for each in naive_losses(before, row, trainer.args)]
    ).mean()
    assert (tiny.logged(trainer), trainer.compute_path.fast) == (pytest.approx([loss.item()], rel=1e-5), kind != "t5")
    assert tiny.relative_error(recorder.steps[0], tiny.gradients(before, loss)) < 1e-4
    assert len(model.ilql_heads.q_heads) == 1 + two_qs


def test_a_batch_of_eight_equals_four_of_two_with_a_short_last_window():
    runs = []
    for size, steps in ((8, 1), (2, 4)):
        options = {"callbacks": [recorder := tiny.GradientRecorder()]}
        ilql(
            None,
            options,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            optim="sgd",
            max_steps=-1,
        ).train()
        runs.append(recorder.steps)
    assert len(runs[0]) == 2
    assert max(map(tiny.relative_error, *runs)) < 1e-4


def test_the_targets_get_no_gradient_and_follow_the_q_heads():
    trainer = ilql(with_distinct_targets(Causal.from_pretrained(base())), max_steps=1, learning_rate=0.1)
    heads = trainer.model.ilql_heads
    before = tiny.weights(heads.target_q_heads)
    trainer.train()
    expected = {name: 0.7 * before[name] + 0.3 * weight for name, weight in tiny.weights(heads.q_heads).items()}
    torch.testing.assert_close(tiny.weights(heads.target_q_heads), expected)
    assert not any(weight.requires_grad for weight in heads.target_q_heads.parameters())


def test_targets_in_bf16_follow_in_steps_smaller_than_it_can_hold():
    heads = ILQLHeads(8, 50, 1).bfloat16()
    for name, weight in heads.named_parameters():
        weight.data.fill_(1.0 if name.startswith("target") else 1.5)
    for step in range(200):
        heads.move_targets(0.005, seed=step)
    assert heads.target_q_heads[0][2].weight.float().mean().item() == pytest.approx(1.5 - 0.5 * 0.995**200, abs=0.005)


def test_heads_run_only_at_action_positions():
    trainer, sizes = ilql(max_steps=1, per_device_train_batch_size=12), set()
    for layer in trainer.model.ilql_heads.modules():
        layer.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    trainer.train()
    assert sizes == {sum(label != -100 for row in trainer.train_dataset for label in row["labels"])}

    sizes.clear()
    model, positions = trainer.model.eval(), torch.tensor([[False, True, True]])
    assert (model(IDS).qs, sizes) == (None, set())
    output, states = model(IDS, action_positions=positions), last_hidden_state(model, input_ids=IDS)[1][1:]
    torch.testing.assert_close(output.value, model.ilql_heads.v_head(states)[:, 0])
    assert (output.qs.shape, output.target_q.shape, sizes) == ((2, 2, tiny.VOCABULARY), (2, tiny.VOCABULARY), {2})


@pytest.mark.parametrize("adapter", [None, tiny.lora()])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_generation_shifts_the_logits_by_the_advantages_and_uses_the_cache(kind, adapter):
    model = with_distinct_targets(
        (Seq2Seq if kind == "t5" else Causal).from_pretrained(base(kind), peft_config=adapter)
    )
    rows, widths = [[5, 6, 7, 8], [9, 10]], []
    model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    options = {"max_new_tokens": 4, "eos_token_id": tiny.EOS, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**tiny.padded(rows, "left"), beta=3.0, **options)
    assert widths[1:] == [1, 1, 1]

    for row, tokens, found in zip(rows, output.sequences[:, -4:].tolist(), torch.stack(output.logits, 1), strict=True):
        inputs = (
            {"input_ids": [row], "decoder_input_ids": [[tiny.PAD, *tokens]]}
            if kind == "t5"
            else {"input_ids": [row + tokens]}
        )
        logits, states = (
            each[-5:-1]
            for each in last_hidden_state(model, **{name: torch.tensor(ids) for name, ids in inputs.items()})
        )
        first, second = (head(states) for head in model.ilql_heads.target_q_heads)
        expected = logits + 3.0 * (torch.minimum(first, second) - model.ilql_heads.v_head(states))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert tokens == expected.argmax(-1).tolist()
    plain = model.pretrained_model.generate(input_ids=IDS, max_new_tokens=4)
    assert torch.equal(model.generate(IDS, beta=0.0, max_new_tokens=4), plain)


def test_the_targets_and_beta_are_saved_and_resumed():
    def build(**settings):
        return ilql(save_strategy="steps", save_steps=2, learning_rate=1e-2, beta=5.0, **settings)

    (whole := build()).train()
    (resumed := build(output_dir="resumed")).train(resume_from_checkpoint="out/checkpoint-2")
    reloaded = Causal.from_pretrained("out/checkpoint-4")
    for model in (resumed.model, reloaded):
        torch.testing.assert_close(tiny.weights(model), tiny.weights(whole.model), rtol=0, atol=0)
    assert (tiny.history(resumed), reloaded.beta) == (tiny.history(whole), 5.0)
    assert {"q_loss", "v_loss", "cql_loss", "awac_loss", "q", "v"} <= whole.state.log_history[0].keys()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("out/checkpoint-4")(IDS).logits, reloaded(IDS).logits
    )


def test_a_model_from_trlx_opens_with_all_its_heads():
    model = with_distinct_targets(Causal.from_pretrained(base(), two_qs=False))
    tensors = {name.replace("pretrained_model.", "base_model."): each for name, each in model.state_dict().items()}
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    torch.testing.assert_close(Causal.from_pretrained("base").state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="holds 1 Q heads"):
        Causal.from_pretrained("base", two_qs=True)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_predictions_are_steered_and_need_no_reward(kind):
    trainer = ilql(base(kind), predict_with_generate=True, max_new_tokens=3, beta=20.0)
    rows = [EPISODES[0], {"prompt": " a cat"}, {"prompt": " a dog", "completion": " ran"}]
    output = trainer.predict(rows)
    ids = torch.tensor([tiny.tokenizer().encode(" a cat")])
    expected = trainer.model.generate(ids, max_new_tokens=3)[0, 1 if kind == "t5" else ids.shape[1] :]
    assert output.predictions[1, int(kind == "t5") :][: len(expected)].tolist() == expected.tolist()
    assert [row["label"] for row in output.rows] == [EPISODES[0]["completion"], "", " ran"]
    assert output.metrics["test_loss"] == pytest.approx(trainer.evaluate(rows[:1])["eval_loss"], rel=1e-5)


def test_tokenised_rows_keep_their_rewards():
    rows = [{**row, "reward": episode["reward"]} for row, episode in zip(tiny.tokenized(12), EPISODES, strict=True)]
    assert ilql().evaluate(rows)["eval_loss"] == pytest.approx(ilql().evaluate(EPISODES)["eval_loss"], rel=1e-6)


def test_what_cannot_be_honoured_raises():
    with pytest.raises(DataError, match="no `reward`"):
        ilql(options={"train_dataset": tiny.completions()})
    with pytest.raises(ValueError, match="not a AutoModelForCausalLMWithValueHead"):
        ilql(AutoModelForCausalLMWithValueHead.from_pretrained("base"))
    with pytest.raises(ValueError, match="needs AutoModelForSeq2SeqLMWithILQLHeads"):
        Causal.from_config(tiny.config("t5"))
    for settings, message in (({"tau": 2.0}, "between 0 and 1"), ({"label_smoothing_factor": 0.1}, "label smoothing")):
        with pytest.raises(ValueError, match=message):
            ilql(**settings)


def test_the_command_trains_and_export_says_what_is_lost(capsys):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in EPISODES))
    flags = ["--model", base(), "--train_data", "rows.jsonl", "--eval_data", "rows.jsonl", "--max_steps", "2"]
    assert main(["ilql", *flags, "--output_dir", "out", "--use_cpu", "--beta", "2"]) == 0
    assert Causal.from_pretrained("out").beta == 2
    assert main(["export", "--model", "out", "--output_dir", "plain"]) == 0
    assert "without their steering" in capsys.readouterr().out


def test_the_evaluation_loss_is_a_mean_over_actions_whatever_the_batch_size():
    one, four = (ilql(per_device_eval_batch_size=size).evaluate()["eval_loss"] for size in (1, 4))
    assert one == pytest.approx(four, rel=1e-5)


def test_the_beta_of_the_arguments_wins_over_a_checkpoints():
    ilql(save_strategy="steps", save_steps=2).train()
    (resumed := ilql(beta=8.0)).train(resume_from_checkpoint="out/checkpoint-2")
    assert resumed.model.beta == 8


def test_a_live_model_with_q_heads_is_no_reward_model_but_its_folder_gives_values():
    model = AutoModelForCausalLMWithILQLHeads.from_pretrained(tiny.saved(tiny.language_model()))
    uses = (lambda: RewardScorer(model, tiny.tokenizer()), lambda: RewardTrainer(model, tiny.arguments()))
    for use in (*uses, lambda: CriticModel.from_pretrained(model)):
        with pytest.raises(ValueError, match="ILQL heads cannot be used as a reward model"):
            use()
    assert len(RewardScorer.from_pretrained(tiny.saved(model, "saved"))(["a"])) == 1
