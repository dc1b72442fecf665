#pragma once

#include <optional>
#include <string>

namespace kw {

struct HttpAnswer {
  int status = 0;    ///< 0 if none came
  std::string body;  ///< or else why none came
  std::optional<double> retry_after_s;
  bool is_hopeless = false;  ///< none came, for a reason that will not pass: a certificate, or a proxy's refusal
};

/// Posts JSON, through the proxy that the usual variables name, and trusting the certificates that they name. Follows
/// no redirect. Thread-safe.
HttpAnswer post_json(const std::string& url, const std::string& body, const std::string& bearer_token);

}  // namespace kw
