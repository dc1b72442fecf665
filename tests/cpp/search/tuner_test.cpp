#include "search/tuning/tuner.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <set>
#include <utility>

#include "base/error.h"
#include "search/tuning/agreement.h"
#include "search/tuning/race.h"

namespace kw {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

/// A module of layers, each with plans of one step, whose schedules have set times. It is compiler and machine in one.
class World : public Timer {
 public:
  using Plans = std::vector<std::pair<std::string, std::vector<double>>>;

  std::vector<std::pair<std::string, Plans>> layers;
  double library_ms = 10;
  std::set<std::string> broken, wrong, crashing, unplannable;  // of "layer.plan/schedule", or "layer.plan"
  std::vector<std::string> built, timed;
  int forwards = 0;
  double disturbance = 1;  // of the next forward alone

  Compilation compile(const Choices& choices) const {
    const auto chosen = [](const auto& map, const std::string& name, const std::string& favourite) {
      return map.contains(name) ? map.at(name) : favourite;
    };
    Compilation result;
    result.source = chosen(choices.decisions, "module", "kernels");
    result.decisions.push_back({"module", {"kernels", "library"}, result.source});
    if (result.source == "library") return result;
    for (const auto& [layer, plans] : layers) {
      Decision decision{layer, {}, chosen(choices.decisions, layer, plans[0].first)};
      Step step{.name = layer, .key = layer + "." + decision.chosen};
      ensure(!unplannable.contains(step.key), "no such plan");
      for (const auto& [plan, times] : plans) {
        decision.options.push_back(plan);
        for (size_t i = 0; plan == decision.chosen && i < times.size(); ++i) {
          step.schedules.push_back(std::to_string(i));
        }
      }
      step.chosen = chosen(choices.schedules, step.key, "0");
      result.source += " " + step.key + "/" + step.chosen;
      result.decisions.push_back(decision);
      result.steps.push_back(step);
      result.uses.push_back({step.name, layer});
    }
    return result;
  }

  std::vector<std::string> build(const std::vector<Trial>& trials, const std::function<bool()>& stop) override {
    std::vector<std::string> errors;
    for (const Trial& trial : trials) {
      if (stop()) break;
      built.push_back(trial.step.key + "/" + trial.schedule);
      errors.emplace_back(broken.contains(built.back()) ? "out of shared memory" : "");
    }
    return errors;
  }

  std::vector<Reading> time_forwards(const std::vector<Compilation>& compilations) override {
    std::vector<Reading> readings;
    for (const Compilation& compilation : compilations) {
      ++forwards;
      Reading reading{.ms = compilation.steps.empty() ? library_ms : 0};
      for (const Step& step : compilation.steps) *reading.ms += reading.step_ms[step.name] = ms(step, step.chosen);
      for (const Step& step : compilation.steps) {
        if (crashing.contains(step.key + "/" + step.chosen)) reading = {.error = "illegal address"};
      }
      if (reading.ms) *reading.ms *= std::exchange(disturbance, 1);
      readings.push_back(reading);
    }
    return readings;
  }

  std::vector<TrialResult> time_trials(const Compilation& /*compilation*/, const std::vector<Trial>& trials) override {
    const auto print = [&](const std::string& name) { return Fingerprint{{wrong.contains(name) ? 5.0 : 1.0}}; };
    std::vector<TrialResult> results;
    for (const Trial& trial : trials) {
      timed.push_back(trial.source);
      results.push_back({{.ms = ms(trial.step, trial.schedule)},
                         print(trial.source),
                         print(trial.step.key + "/" + trial.step.chosen)});
      if (crashing.contains(trial.source)) results.back() = {{.error = "illegal address"}};
    }
    return results;
  }

 private:
  double ms(const Step& step, const std::string& schedule) const {
    for (const auto& [layer, plans] : layers) {
      for (const auto& [plan, times] : plans) {
        if (step.key == std::string(layer).append(".").append(plan)) return times.at(std::stoi(schedule));
      }
    }
    throw InternalError("unknown step");
  }
};

class TunerTest : public testing::Test {
 protected:
  void TearDown() override { unlink(path.c_str()); }

  std::vector<Variant> run(TuningLimits limits = {}) {
    const SearchSpace space{[&](const Choices& choices) { return world.compile(choices); },
                            [](const Choices& /*choices*/, const std::vector<Step>& steps) {
                              std::vector<std::string> sources;
                              for (const Step& step : steps) {
                                for (const std::string& schedule : step.schedules)
                                  sources.push_back(step.key + "/" + schedule);
                              }
                              return sources;
                            }};
    world.built = world.timed = {};
    world.forwards = 0;
    TuningCache cache(path);
    return tune(space, world, cache, {"task", device, limits});
  }
  std::string winner(TuningLimits limits = {}) { return run(limits).front().compilation.source; }

  World world;
  std::string device = "H100";
  const std::string path = testing::TempDir() + "tuner" + std::to_string(getpid()) + ".jsonl";
};

TEST_F(TunerTest, APlanThatStartsBehindWinsOnceTuned) {
  world.layers = {{"conv", {{"packed", {4, 3.9}}, {"direct", {5, 3, 6}}, {"hopeless", {30, 1}}}}};
  const std::vector<Variant> ranking = run();
  EXPECT_EQ(ranking[0].compilation.source, "kernels conv.direct/1");
  EXPECT_EQ(ranking[0].reading.ms, 3);
  EXPECT_EQ(ranking[1].compilation.source, "kernels conv.packed/1");
  EXPECT_EQ(ranking[2].compilation.source, "library");
  EXPECT_THAT(world.built, Not(Contains("conv.hopeless/1")));
}

TEST_F(TunerTest, CombinesTheGainsOfSeveralDecisions) {
  for (const char* layer : {"a", "b", "c", "d", "e"}) world.layers.push_back({layer, {{"x", {2}}, {"y", {1}}}});
  EXPECT_EQ(winner(), "kernels a.y/0 b.y/0 c.y/0 d.y/0 e.y/0");
}

TEST_F(TunerTest, ANetworksLayersChangeTogetherAndEachKeepsItsBest) {
  std::string best = "kernels";
  for (int layer = 0; layer < 30; ++layer) {
    const std::string name = "l" + std::to_string(layer);
    world.layers.push_back({name, {{"x", {2}}, {"y", {layer % 3 == 0 ? 1.0 : 4.0}}, {"library", {5}}}});
    best += " " + name + (layer % 3 == 0 ? ".y/0" : ".x/0");
  }
  world.library_ms = 100;
  EXPECT_EQ(winner(), best);
  EXPECT_LE(world.forwards, 8);
}

TEST_F(TunerTest, TheLibraryWinsOnlyByMoreThanATie) {
  world.layers = {{"relu", {{"map", {10.1}}}}};
  EXPECT_EQ(winner(), "kernels relu.map/0");
  device = "A100";
  world.library_ms = 9.8;
  EXPECT_EQ(winner(), "library");
}

TEST_F(TunerTest, OneDisturbedReadingDoesNotHandTheLibraryTheWin) {
  world.layers = {{"sum", {{"row", {9}}}}};
  world.disturbance = 1.5;
  EXPECT_EQ(run().front().reading.ms, 9);
  EXPECT_EQ(run().front().reading.ms, 9);
  EXPECT_EQ(world.forwards, 0);
}

TEST_F(TunerTest, APlanThatLostOnlyToAStallGoesToTheJudge) {
  const auto judged = [&](double kernel_ms, double disturbance) {
    unlink(path.c_str());
    world.layers = {{"conv", {{"fma", {kernel_ms}}}}};
    world.library_ms = 0.1;
    world.disturbance = disturbance;
    const std::vector<Variant> variants = run({.budget_s = 0});
    EXPECT_EQ(variants[0].compilation.source, "library");
    return worth_judging(variants).size();
  };
  EXPECT_EQ(judged(0.01, 100), 1);
  EXPECT_EQ(judged(0.01, 20), 0);
  EXPECT_EQ(judged(0.2, 100), 0);
}

TEST_F(TunerTest, DropsSchedulesThatBreakCrashOrDisagree) {
  world.layers = {{"mm", {{"split", {1, 5, 2, 3, 4, 6}}}}};
  world.broken = {"mm.split/0"};
  world.wrong = {"mm.split/2"};
  world.crashing = {"mm.split/3"};
  EXPECT_EQ(winner(), "kernels mm.split/4");
}

TEST_F(TunerTest, AWrongFavouriteIsOutvoted) {
  world.layers = {{"mm", {{"split", {1, 3, 2, 4}}}}};
  world.wrong = {"mm.split/0"};
  EXPECT_EQ(winner(), "kernels mm.split/2");
}

TEST_F(TunerTest, FailedPlansComeLastWithTheirErrors) {
  world.layers = {{"mm", {{"a", {1, 1}}, {"b", {1}}, {"c", {1}}, {"d", {5}}}}};
  world.broken = {"mm.a/0", "mm.a/1"};
  world.crashing = {"mm.b/0"};
  world.unplannable = {"mm.c"};
  const std::vector<Variant> ranking = run();
  ASSERT_EQ(ranking.size(), 4);
  EXPECT_EQ(ranking[0].compilation.source, "kernels mm.d/0");
  EXPECT_THAT(ranking[2].reading.error, HasSubstr("shared memory"));
  EXPECT_THAT(ranking[3].reading.error, HasSubstr("illegal address"));
}

TEST_F(TunerTest, LeavesNegligibleStepsAlone) {
  world.layers = {{"mm", {{"a", {5, 4}}}}, {"bias", {{"a", {0.01, 0.005}}}}};
  EXPECT_EQ(winner(), "kernels mm.a/1 bias.a/0");
  EXPECT_THAT(world.timed, Not(Contains(StartsWith("bias"))));
}

TEST_F(TunerTest, ALaterRunTimesOnlyWhatIsNew) {
  world.layers = {{"mm", {{"a", {6, 5, 4, 3}}}}};
  world.broken = {"mm.a/0"};
  EXPECT_EQ(winner({.schedules = 3}), "kernels mm.a/2");
  EXPECT_EQ(winner({.schedules = 3}), "kernels mm.a/2");
  EXPECT_THAT(world.built, IsEmpty());
  EXPECT_THAT(world.timed, IsEmpty());
  EXPECT_EQ(world.forwards, 0);
  EXPECT_EQ(winner(), "kernels mm.a/3");
  EXPECT_THAT(world.timed, ElementsAre("mm.a/3"));
}

TEST_F(TunerTest, WithNoBudgetOnlyTheFavouriteMeetsTheLibrary) {
  world.layers = {{"mm", {{"a", {5, 4}}, {"b", {1}}}}};
  EXPECT_EQ(winner({.budget_s = 0}), "kernels mm.a/0");
  EXPECT_THAT(world.built, ElementsAre("mm.a/0"));
  EXPECT_EQ(world.forwards, 2);
}

TEST(Race, CloseContestantsRunUntilTheirTimesSettle) {
  std::vector<std::optional<double>> ms{3.0, 3.6, 9.0, std::nullopt};
  std::vector<double> settling{2.8, 2.8, 3.0, 3.3};
  std::vector<int> runs(ms.size());
  std::vector<Contestant> field;
  for (size_t i = 0; i < ms.size(); ++i) {
    field.push_back({&ms[i], [&, i](int /*repeats*/) {
                       if (i == 1) ms[i] = settling.at(settling.size() - 1 - runs[i]);
                       ++runs[i];
                     }});
  }
  race(field, {});
  EXPECT_EQ(ms[1], 2.8);
  EXPECT_THAT(runs, ElementsAre(4, 4, 0, 0));
}

TEST(Agreement, ToleratesRoundingButNotAHoleOrAnotherShape) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  EXPECT_THAT(sides_with_majority({{{1, 2, 0}}, {{1, 2.001, 0}}, {{1, nan, 0}}, {{1, 2}}, {{2, 1, 0}}}),
              ElementsAre(true, true, false, false, false));
  EXPECT_THAT(sides_with_majority({{{0, nan}}, {{0, nan}}}), ElementsAre(true, true));
}

}  // namespace
}  // namespace kw
