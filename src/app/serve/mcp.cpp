#include "app/serve/mcp.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "app/fields.h"
#include "base/digest.h"
#include "base/text.h"
#include "store/corpus.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// The latest first. A client of a later revision falls back on these.
constexpr std::array kRevisions{"2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"};

enum RpcCode { kParseError = -32700, kInvalidRequest = -32600, kNoSuchMethod = -32601, kInvalidParameters = -32602 };

struct RpcError : std::runtime_error {
  RpcError(RpcCode rpc_code, const std::string& message) : std::runtime_error(message), code(rpc_code) {}
  RpcCode code;
};

Json property(const char* type, const char* description) { return {{"type", type}, {"description", description}}; }

Json one_of(const std::vector<std::string>& words, const char* description) {
  return {{"type", "string"}, {"enum", words}, {"description", description}};
}

Json tool_json(const char* name, const char* description, const std::vector<std::string>& required,
               const Json& properties) {
  return {{"name", name},
          {"description", description},
          {"inputSchema",
           {{"type", "object"}, {"properties", properties}, {"required", required}, {"additionalProperties", false}}}};
}

Json describe_tools() {
  const Json task = {
      {"task", property("string", "Python source with Model, get_inputs and get_init_inputs, as in KernelBench")},
      {"entry_point", property("string", "The task's class, if it is not Model")},
      {"overrides", property("object", R"(Constants of the task, to Python literals: {"batch_size": "2"})")},
      {"precision", one_of({"fp32", "tf32", "bf16", "fp16"}, "fp32 is the task as written")},
      {"eval", property("boolean", "Put the model in eval mode")},
      {"train", property("boolean", "Take the backward pass too")},
      {"chip", property("string", "As in h100 or a100; by default the server's")},
      {"timeout", property("number", "Seconds; by default 300")}};
  Json compiling = task;
  compiling["target"] = one_of({"triton", "cuda", "pallas", "ascend"}, "By default the fastest");
  Json judging = task;
  judging.update({{"candidate", property("string", "Python source that defines ModelNew")},
                  {"rules", one_of({"strict", "kernelbench", "kernelgym"}, "By default strict")},
                  {"allow_library", property("boolean", "Pass a right candidate that has no kernel of its own")},
                  {"seed", property("integer", "Of the inputs; by default a new one")},
                  {"parent", property("integer", "The attempt that this one follows from")},
                  {"run", property("string", "For the archive: the run that this sample belongs to")},
                  {"step", property("integer", "Its step of training")},
                  {"group", property("string", "Samples of one group get the same inputs")}});
  return Json::array(
      {tool_json(
           "judge",
           "Checks a kernel against a PyTorch or JAX task, and times both. If it fails, says why and how to mend it.",
           {"task", "candidate"}, judging),
       tool_json("profile",
                 "Judges a kernel, and gives each launch's time, grid, registers, spills and share of the roofline.",
                 {"task", "candidate"}, judging),
       tool_json("compile", "Gives a file of fused kernels for a task, to start from. It is neither tuned nor judged.",
                 {"task"}, compiling),
       tool_json("search_corpus", "Finds kernels in the indexed source trees, by words in their names, paths and code.",
                 {"query"},
                 {{"query", property("string", "As in: paged attention")},
                  {"language", one_of({"triton", "pallas", "cuda", "task"}, "Only these")},
                  {"limit", property("integer", "Results, from 1 to 50; by default 5")}})});
}

const Json& tools() {
  static const Json described = describe_tools();
  return described;
}

/// The names of the tool's arguments.
std::set<std::string> arguments_of(const std::string& name) {
  const auto tool = std::find_if(tools().begin(), tools().end(), [&](const Json& it) { return it.at("name") == name; });
  if (tool == tools().end()) throw RpcError(kInvalidParameters, fmt::format("there is no tool '{:.100}'", name));
  std::set<std::string> names;
  for (const auto& item : tool->at("inputSchema").at("properties").items()) names.insert(item.key());
  return names;
}

Json tool_result(const std::string& text, const Json& structured) {
  Json result = {{"content", Json::array({{{"type", "text"}, {"text", text}}})}, {"isError", structured.is_null()}};
  if (!structured.is_null()) result["structuredContent"] = structured;
  return result;
}

/// What an agent needs of a job: the whole verdict would fill its context.
Json summary_of(const Json& job) {
  Json summary = {{"feedback", job.at("feedback")}, {"reward", job.at("reward")}};
  for (const char* name : {"status", "attempt", "speedup", "candidate_ms", "reference_ms", "diagnosis"}) {
    summary[name] = job.at("verdict").value(name, Json());
  }
  return summary;
}

std::string job_name(const std::string& session, const Json& id) {
  return "mcp-" + digest(session) + digest(json_line(id));
}

}  // namespace

Json McpTools::finished(Action action, const Json& arguments, const std::string& job) const {
  Json result = service_().complete(action, job, arguments);
  if (result.at("state") == "cancelled") throw UserError("the job was cancelled");
  if (result.at("state") != "done") throw UserError("the server is shutting down");
  return result;
}

Json McpTools::search(const Json& arguments) const {
  if (!settings_.allows_corpus)
    throw UserError("the corpus is private, unless the server is started with --allow-corpus");
  const Fields fields(arguments);
  fields.choice("language", 0, {"triton", "pallas", "cuda", "task"});
  const auto limit = static_cast<int64_t>(fields.number("limit", 5, 1, 50));
  Json hits = Json::array();
  std::string text;
  for (const auto& [excerpt, path, origin] :
       Corpus(corpus_path()).search(fields.text("query", std::nullopt, 1, 1000), fields.text("language", ""), limit)) {
    hits.push_back({{"name", excerpt.name},
                    {"path", path},
                    {"line", excerpt.line},
                    {"licences", origin.licences},
                    {"text", excerpt.text}});
    text += fmt::format("{}:{} ({}):\n```\n{}```\n", path, excerpt.line,
                        origin.licences.empty() ? "no licence found" : join(origin.licences, ", "), excerpt.text);
  }
  return tool_result(hits.empty() ? "Nothing matches." : text, {{"results", hits}});
}

Json McpTools::call(const std::string& tool, Json arguments, const std::string& job) const {
  Fields(arguments).allow_only(arguments_of(tool));
  if (tool == "search_corpus") return search(arguments);
  arguments["author"] = "mcp";
  if (tool == "compile") {
    arguments["candidate"] = "";
    const Json report = finished(Action::compile, arguments, job).at("verdict");
    if (!report.contains("source")) throw UserError(report.value("message", ""));
    return tool_result(report.at("source"),
                       {{"source", report.at("source")}, {"library_calls", report.at("library_calls")}});
  }
  arguments["profile"] = tool == "profile" && settings_.allows_profile;
  const Json result = finished(Action::judge, arguments, job);
  Json summary = summary_of(result);
  std::string text =
      fmt::format("{}\nThis is attempt {}.", summary.value("feedback", ""), summary.at("attempt").dump());
  if (tool == "judge") return tool_result(text, summary);
  summary["kernels"] = result.at("verdict").at("kernels");
  for (Json& kernel : summary["kernels"]) {
    kernel.erase("listings");
    text += "\n" + json_line(kernel);
  }
  if (!settings_.allows_profile) text += "\nHardware counters need a server that was started with --allow-profile.";
  return tool_result(text, summary);
}

Json McpTools::result_for(const std::string& method, const Json& parameters, const std::string& job) const {
  if (method == "ping") return Json::object();
  if (method == "tools/list") return {{"tools", tools()}};
  if (method == "initialize") {
    const auto* asked = std::find(kRevisions.begin(), kRevisions.end(), Fields(parameters).text("protocolVersion", ""));
    return {{"protocolVersion", asked == kRevisions.end() ? kRevisions[0] : *asked},
            {"capabilities", {{"tools", Json::object()}}},
            {"serverInfo", {{"name", "kernelwright"}, {"version", KERNELWRIGHT_VERSION}}}};
  }
  if (method != "tools/call") throw RpcError(kNoSuchMethod, fmt::format("there is no method '{:.100}'", method));
  const std::string tool = Fields(parameters).text("name", std::nullopt);
  try {
    return call(tool, parameters.value("arguments", Json::object()), job);
  } catch (const UserError& error) {
    return tool_result(error.what(), nullptr);  // for the model to read, and to try again
  }
}

std::string McpTools::answer(const std::string& message, const std::string& session) const {
  Json reply = {{"jsonrpc", "2.0"}, {"id", nullptr}};
  RpcCode stage = kParseError;
  try {
    const Json json = parse_object(message);
    stage = kInvalidRequest;
    const Fields fields(json);
    if (const Json* id = fields.find("id")) reply["id"] = *id;
    const std::string method = fields.text("method", std::nullopt);
    stage = kInvalidParameters;
    const Json parameters = json.value("params", Json::object());
    if (method == "notifications/cancelled" && parameters.contains("requestId")) {
      service_().cancel(Service::Dialect::v1, job_name(session, parameters.at("requestId")));
    }
    if (reply["id"].is_null()) return "";
    const std::string job = job_name(session, reply["id"]);
    Json result = result_for(method, parameters, job);
    reply["result"] = std::move(result);
  } catch (const RpcError& error) {
    reply["error"] = {{"code", error.code}, {"message", error.what()}};
  } catch (const std::exception& error) {
    reply["error"] = {{"code", stage}, {"message", error.what()}};
  }
  return json_line(reply);
}

}  // namespace kw
