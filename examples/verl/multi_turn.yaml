# GRPO in verl 0.9, with three turns of the judge's feedback. docs/guides/reward-server.md has the commands.
hydra:
  searchpath:
    - pkg://verl.trainer.config

defaults:
  - ppo_trainer
  - _self_

algorithm:
  adv_estimator: grpo

data:
  train_files: tasks.parquet
  val_files: tasks.parquet
  train_batch_size: 16
  max_prompt_length: 4096
  max_response_length: 24576 # all the turns, with their feedback

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
    external_lib: kernelwright.verl_loop # registers the agent loop
  actor:
    ppo_mini_batch_size: 16
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 32768
  rollout:
    name: vllm
    n: 8
    agent:
      default_agent_loop: kernelwright
    multi_turn:
      enable: true
      max_assistant_turns: 3

reward:
  custom_reward_function:
    path: pkg://kernelwright.verl
    name: compute_score
    reward_kwargs:
      server: ${oc.env:KERNELWRIGHT_SERVER,"http://127.0.0.1:10907"}

trainer:
  project_name: kernels
  experiment_name: multi_turn
  logger: [console]
