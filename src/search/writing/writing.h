#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "hardware/target.h"
#include "search/writing/chat.h"

// The loop in which a language model writes kernels and reads the judge's verdicts.
namespace kw {

struct WritingLimits {
  int samples = 4;  ///< independent conversations
  int turns = 3;
  int64_t token_budget = 1'000'000;  ///< for one task, prompts included
  int64_t reply_tokens = 65'536;
  size_t feedback_bytes = 4000;
};

/// What the loop needs of a verdict.
struct Appraisal {
  bool passes = false;
  bool blameless = false;  ///< the task or the machine is at fault
  std::optional<double> speedup;
  std::string feedback;
  std::optional<int64_t> attempt;
};

struct Draft {
  int turn = 0;  ///< from 1
  int sample = 0;
  std::string code;  ///< empty if the reply had none, or was cut off
  Appraisal appraisal;
  std::vector<ChatMessage> prompt;
  ChatReply reply;
};

struct Assignment {
  std::string
      prompt;  ///< with {task}, {class}, {device}, {execution}, {examples} and {start}; empty for the built-in one
  std::string task;
  std::string class_name;  ///< "ModelNew"
  std::string device;
  std::optional<Draft> start;  ///< a kernel to beat or, if it does not pass, to mend
  bool stops_at_a_pass = false;
  std::string examples;            ///< a paragraph of others' kernels, or nothing
  Target target = Target::Triton;  ///< whose execution model the prompt teaches
  bool has_pallas_triton = true;
};

/// From `turn` on, the endpoint gave `sample` no reply. That says nothing about the model.
struct LostSample {
  int turn = 0;
  int sample = 0;
};

struct Writing {
  std::vector<Draft> drafts;  ///< by turn, then sample
  std::vector<LostSample> failures;
  int64_t tokens = 0;
  std::vector<std::string> warnings;
};

/// Judges `draft.code`, which follows from the attempt `parent`. Called from several threads at once.
using Appraise = std::function<Appraisal(const Draft& draft, std::optional<int64_t> parent)>;

/// Each turn, each conversation sees the prompt, its own last reply less the thinking, and the verdict on it.
Writing write_kernels(const Chat& chat, const Appraise& appraise, const Assignment& assignment,
                      const WritingLimits& limits);

/// The fastest draft that passes, if it is clearly faster than `start` or that does not pass. Untimed, the first.
const Draft* best_draft(const std::vector<Draft>& drafts, const std::optional<Draft>& start);

std::string prompt_for(const Assignment& assignment, size_t feedback_bytes);

}  // namespace kw
