#pragma once

#include <string>

#include "app/session/session.h"

namespace kw {

/// Runs requests to optimize or repair, with a language model's help if the settings name one.
class Assistant {
 public:
  /// Throws a UserError for a bad URL or prompt file.
  explicit Assistant(const ModelSettings& settings);

  /// The best of the session's own result and the model's drafts. Its report lists the drafts under `llm`, with the
  /// `endpoint_failures`. If there is neither a result nor a draft, it is `unsupported` and has no source.
  Outcome run(Session& session, const Request& request) const;

 private:
  ModelSettings settings_;
  std::string prompt_;
  Chat chat_;
};

}  // namespace kw
