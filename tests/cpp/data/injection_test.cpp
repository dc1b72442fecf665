#include "data/faults/injection.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

namespace kw {
namespace {

using Json = nlohmann::ordered_json;

TEST(Injection, AFaultIsKeptOnlyIfOtherInputsWouldShowItToo) {
  const std::string folder = testing::TempDir() + "kernelwright-injection-" + std::to_string(getpid());
  std::filesystem::create_directories(folder);
  {
    Archive archive(folder + "/archive.sqlite");
    const auto is_kept = [&](double mean, const std::string& message) {
      const Json verdict = {{"status", "wrong"},
                            {"message", message},
                            {"attempt", archive.add({.task_source = "x", .verdict = "{}"})},
                            {"diagnosis", {{{"kind", "wrong_values"}}}},
                            {"error", {{"candidate", {{"mean", mean}}}, {"limit", {{"mean", 1.0}}}}}};
      const Hear hear = [&](const Hearing& /*hearing*/) { return verdict; };
      const Json pass = {{"status", "pass"}, {"attempt", 1}};
      return !try_fault(archive, hear, {.kind = "wrong_sign"}, {}, pass, 4).symptom.empty();
    };
    EXPECT_TRUE(is_kept(5, "its mean error is 5, and the limit 1"));
    EXPECT_FALSE(is_kept(1.2, "its mean error is 1.2, and the limit 1"));
    EXPECT_FALSE(is_kept(0.1, "its worst error is 900, and the limit 2"));
    EXPECT_TRUE(is_kept(0.1, "3 of 80 elements are NaN or infinite on one side only"));
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace kw
