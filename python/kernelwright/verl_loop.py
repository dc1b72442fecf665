"""An agent loop for verl 0.9, in which the model answers, reads the judge's feedback and answers again.

Importing this module registers it as `kernelwright`. examples/verl/multi_turn.yaml shows the settings.
"""

import asyncio
import uuid
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.utils.profiler import simple_timer

from kernelwright.verl import compute_score

_USUAL_TURNS = 3
_NEXT = "{feedback}\n{wish} Reply with the whole file in one fenced Python block."


@register("kernelwright")
class KernelLoop(AgentLoopBase):
    """The rollout's reward is that of its best turn, so that trying for a faster kernel risks nothing."""

    async def run(self, sampling_params: dict[str, Any], **sample: Any) -> AgentLoopOutput:
        messages = list(sample["raw_prompt"])
        tokens = await self.ct_build_initial_tokens(messages)
        limit = self.rollout_config.response_length
        turns = self.rollout_config.multi_turn.max_assistant_turns or _USUAL_TURNS
        request_id = uuid.uuid4().hex
        mask: list[int] = []
        logprobs: list[float] | None = None
        metrics: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        results: list[dict[str, Any]] = []
        parent = None
        while True:
            with simple_timer("generate_sequences", metrics):
                output = await self.server_manager.generate(
                    request_id=request_id, prompt_ids=tokens, sampling_params=sampling_params
                )
            fields = {**output.extra_fields, **fields, "max_global_steps": output.extra_fields.get("max_global_steps")}
            # What does not fit in the response is not trained on, so it must not be rewarded.
            reply_ids = output.token_ids[: limit - len(mask)]
            reply_logprobs = output.log_probs[: len(reply_ids)] if output.log_probs else None
            reply, is_thinking = self._text_of(reply_ids), self._text_of(tokens[-8:]).rstrip().endswith("<think>")
            merged, mask, logprobs = await self.ct_merge_assistant_token(
                tokens, reply_ids, mask, (logprobs or []) if reply_logprobs else None, assistant_logprobs=reply_logprobs
            )
            tokens = merged.token_ids
            info = {**fields, **self._identity(sample), "parent": parent, "messages": messages}
            with simple_timer("compute_score", metrics):
                result = await asyncio.to_thread(self._score, sample, "<think>" * is_thinking + reply, info)
            feedback, parent = result.pop("feedback"), result.pop("attempt") or parent
            results.append(result)
            # With nothing timed, a pass cannot be bettered.
            if len(results) == turns or not result["valid"] or (result["correct"] and not result["speedup"]):
                break
            wish = "That is right. Make it faster." if result["correct"] else "Put that right."
            answered = [*messages, {"role": "assistant", "content": reply}]
            messages = [*answered, {"role": "user", "content": _NEXT.format(feedback=feedback, wish=wish)}]
            merged, *metadata = await self.ct_merge_context_msg(answered, messages, tokens, mask, logprobs)
            if len(metadata[0]) >= limit:
                break
            tokens, (mask, logprobs) = merged.token_ids, metadata

        best = max(results, key=lambda result: result["score"])
        fields.update(turn_scores=[result["score"] for result in results], tool_rewards=[], reward_extra_info=best)
        start = len(tokens) - len(mask)
        return AgentLoopOutput(
            prompt_ids=tokens[:start],
            response_ids=tokens[start:][:limit],
            response_mask=mask[:limit],
            response_logprobs=logprobs[:limit] if logprobs else None,
            multi_modal_data={},
            reward_score=best["score"],
            num_turns=2 * len(results),
            metrics=metrics,
            extra_fields=fields,
        )

    def _text_of(self, ids: list[int]) -> str:
        """Special tokens stay, since some models mark their thinking with them, but for one that ends the reply."""
        return str(self.tokenizer.decode(ids[:-1] if ids and ids[-1] in self.tokenizer.all_special_ids else ids))

    def _identity(self, sample: dict[str, Any]) -> dict[str, Any]:
        known = {
            "run": self.config.trainer.experiment_name,
            "step": sample.get("global_steps"),
            "group": sample.get("uid"),
        }
        return {**(sample.get("extra_info") or {}), **{key: value for key, value in known.items() if value is not None}}

    def _score(self, sample: dict[str, Any], reply: str, info: dict[str, Any]) -> dict[str, Any]:
        options = dict(self.config.reward.custom_reward_function.get("reward_kwargs") or {})
        options.update(feedback=True, prompt_opens_thinking=False)
        return compute_score(sample["data_source"], reply, sample["reward_model"]["ground_truth"], info, **options)
