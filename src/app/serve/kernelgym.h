#pragma once

#include <nlohmann/json_fwd.hpp>

#include "app/session/request.h"
#include "store/job_queue.h"

// KernelGYM's request and result, in terms of ours.
namespace kw {

/// Throws a UserError where KernelGYM's schema would.
Request gym_request(const nlohmann::ordered_json& body, Rules rules);

/// A job in any state. All of it goes into a model's next prompt, so it is short.
nlohmann::ordered_json gym_result(const Job& job);

/// The body of /workflow/submit, as /evaluate would take it.
nlohmann::ordered_json gym_workflow_job(const nlohmann::ordered_json& body);
nlohmann::ordered_json gym_workflow_result(const Job& job);

nlohmann::ordered_json gym_batch_result(const std::string& id, const std::vector<Job>& jobs);

}  // namespace kw
