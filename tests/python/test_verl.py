"""The guide's commands, and the configuration in verl's own code where that is installed."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from command_line import KERNEL, RELU, WRONG
from guide import ROOT, follow, script_of


def test_the_guides_commands(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script = script_of("reward-server", leave_out="verl.trainer").replace("10907", port)
    printed = follow(script + "wait %1\n", tmp_path)
    for line in ("first turn: 0.0", "second turn: 1.0", 'kernelwright_verdicts_total{status="pass"} 1'):
        assert line in printed
    assert "PyTorch is fast enough." in (tmp_path / "conversations.jsonl").read_text()


def save_tiny_model(folder):
    """A tokenizer of bytes with Qwen's template, and the configuration of a model that is never loaded."""
    import tokenizers
    import transformers

    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(bytes_.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = bytes_(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)


def test_verl_loads_the_configuration_and_rolls_out_three_turns(tmp_path, monkeypatch):
    pytest.importorskip("verl.experimental.agent_loop", reason="needs verl 0.9")
    import hydra
    import numpy
    from verl import DataProto
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.utils.config import validate_config
    from verl.workers.rollout.replica import TokenOutput

    save_tiny_model(tmp_path)
    monkeypatch.setenv("KERNELWRIGHT_SERVER", "")
    with hydra.initialize_config_dir(str(ROOT / "examples/verl"), version_base=None):
        config = hydra.compose("multi_turn", [f"actor_rollout_ref.model.path={tmp_path}"])
    validate_config(config, use_reference_policy=False, use_critic=False)
    assert get_custom_reward_fn(config)(data_source="test", solution_str=KERNEL, ground_truth=RELU)["correct"] == 1

    answers = [f"Unfinished:\n```python\n{KERNEL}```", *(f"</think>```python\n{code}```" for code in (WRONG, KERNEL))]
    replies = iter(answers)

    async def generate(**_):
        ids = worker.tokenizer.encode(next(replies) + "<|im_end|>")
        return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids))

    async def roll_out():
        return await worker.generate_sequences(DataProto(non_tensor_batch=columns, meta_info={"global_steps": 1}))

    worker = AgentLoopWorker(config, SimpleNamespace(generate=generate))
    row = {"raw_prompt": [{"role": "user", "content": RELU}], "reward_model": {"ground_truth": RELU}}
    row.update(data_source="test", uid="a", extra_info={"uuid": "relu"})
    columns = {name: numpy.fromiter([value], object) for name, value in row.items()}
    rollout = asyncio.run(roll_out())
    assert rollout.non_tensor_batch["turn_scores"][0][:2] == [0, 0]
    assert rollout.batch["rm_scores"].sum() >= 0.5
    response, is_own = rollout.batch["responses"][0], rollout.batch["response_mask"][0].bool()
    assert worker.tokenizer.decode(response[is_own], skip_special_tokens=True) == "".join(answers)
    told = worker.tokenizer.decode(response[~is_own], skip_special_tokens=True)
    assert told.index("no code") < told.index("wrong")
