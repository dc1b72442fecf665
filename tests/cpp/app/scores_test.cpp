#include "app/bench/scores.h"

#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace kw {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

Score timed(const std::string& task, double ms, double eager_ms, double compile_ms) {
  return {
      .task = task, .status = "pass", .candidate_ms = ms, .eager_ms = eager_ms, .peer_ms = {{"compile", compile_ms}}};
}

TEST(Scores, TheBestPeerIsTheFasterOfEagerAndCompile) {
  Score score = timed("a", 1, 8, 4);
  EXPECT_THAT(speedups_of(score), ElementsAre(Pair("best", 4), Pair("compile", 4), Pair("eager", 8)));
  score.peer_ms = {{"compile", 16}, {"compile_cudnn_benchmark", 2}, {"eager_cudnn_benchmark", 3}};
  EXPECT_THAT(speedups_of(score),
              ElementsAre(Pair("best", 8), Pair("best_cudnn_benchmark", 2), Pair("compile", 16), Pair("eager", 8)));
  score.peer_ms["reduce_overhead"] = 5;
  EXPECT_THAT(speedups_of(score), ElementsAre(Pair("best", 8), Pair("best_cudnn_benchmark", 2),
                                              Pair("best_reduce_overhead", 5), Pair("compile", 16), Pair("eager", 8)));
  score.status = "wrong";
  EXPECT_THAT(speedups_of(score), IsEmpty());
}

TEST(Scores, ATaskThatLacksAnAddedPeerIsComparedWithTheBestOfTheOthers) {
  Score convolution = timed("convolution", 1, 8, 4);
  convolution.peer_ms["eager_cudnn_benchmark"] = 1.25;
  const Comparison wider = summarise({convolution, timed("matmul", 1, 8, 5)}).against.at("best_cudnn_benchmark");
  EXPECT_DOUBLE_EQ(wider.geometric_mean, 2.5);
  EXPECT_THAT(wider.fast, ElementsAre(1, 0.5, 0.5));
}

TEST(Scores, TheSummarySaysWhereAPeerFailed) {
  const auto noted = [](const char* note) { return score_of({{"task", "a"}, {"status", "pass"}, {"notes", {note}}}); };
  const Summary summary = summarise({noted("the peer compile failed: no"), noted("float64 ran on part of the batch")});
  EXPECT_EQ(summary.with_failed_peers, 1);
  EXPECT_THAT(describe(summary), testing::HasSubstr("a peer failed on 1 task"));
}

TEST(Scores, TheLibraryCountsAsEagerAndNeverAsFast) {
  Score library = timed("library", 3.9, 4, 2);
  library.library_only = true;
  EXPECT_THAT(speedups_of(library), ElementsAre(Pair("best", 0.5), Pair("compile", 0.5), Pair("eager", 1)));
  library.peer_ms["compile"] = 40;
  EXPECT_THAT(summarise({library}).against.at("compile").fast, ElementsAre(0, 0, 0));
}

TEST(Scores, JaxsLibraryIsJitted) {
  Score library = timed("library", 2.1, 4, 2);
  library.library_only = library.is_jax = true;
  EXPECT_THAT(speedups_of(library), ElementsAre(Pair("best", 1), Pair("compile", 1), Pair("eager", 2)));
}

TEST(Scores, FailuresLowerFastPAndBadTasksCountNowhere) {
  const Summary summary = summarise({timed("a", 1, 8, 8),
                                     timed("b", 1, 2, 1.2),
                                     timed("c", 2, 1, 1),
                                     {.task = "d", .status = "wrong"},
                                     {.task = "e", .status = "bad_task"}});
  EXPECT_THAT(summary.statuses, ElementsAre(Pair("bad_task", 1), Pair("pass", 3), Pair("wrong", 1)));
  EXPECT_DOUBLE_EQ(summary.against.at("eager").geometric_mean, 2);
  const Comparison& best = summary.against.at("best");
  EXPECT_DOUBLE_EQ(best.geometric_mean, std::cbrt(8 * 1.2 * 0.5));
  EXPECT_THAT(best.fast, ElementsAre(0.5, 0.25, 0.25));
  EXPECT_EQ(best.lowest_task, "c");
}

TEST(Scores, AModelsFiguresAddUpTurnByTurn) {
  const Summary summary = summarise({{.task = "a",
                                      .status = "pass",
                                      .eager_ms = 1,
                                      .samples = 3,
                                      .turns = 2,
                                      .passing_drafts = {{1, 1, 0.9}, {2, 1, 1.2}, {2, 3, 1.7}}},
                                     {.task = "b", .status = "wrong", .samples = 3, .turns = 2},
                                     {.task = "c", .status = "bad_task"}});
  using testing::DoubleEq;
  ASSERT_EQ(summary.turns.size(), 2);
  EXPECT_THAT(summary.turns[0].pass_at, ElementsAre(DoubleEq(1.0 / 6), DoubleEq(1.0 / 3), 0.5));
  EXPECT_THAT(summary.turns[1].pass_at, ElementsAre(DoubleEq(1.0 / 3), 0.5, 0.5));
  EXPECT_THAT(summary.turns[0].fast.value(), ElementsAre(0, 0, 0));
  EXPECT_THAT(summary.turns[1].fast.value(), ElementsAre(0.5, 0.5, 0));
}

TEST(Scores, AnEndpointsFailuresAreNotTheModels) {
  const Summary summary = summarise(
      {{.status = "pass", .samples = 2, .turns = 2, .passing_drafts = {{2, 1}}, .endpoint_failures = {{2, 2}}},
       {.status = "unsupported", .samples = 2, .turns = 2, .endpoint_failures = {{1, 1}, {1, 2}}}});
  EXPECT_THAT(summary.turns.at(0).pass_at, ElementsAre(0, 0));
  EXPECT_THAT(summary.turns.at(1).pass_at, ElementsAre(1));
  EXPECT_EQ(summary.endpoint_failures, 3);
}

TEST(Scores, WithoutTimesThereAreNoFigures) {
  const Summary summary = summarise({{.task = "a", .status = "pass"}});
  EXPECT_THAT(summary.against, IsEmpty());
  EXPECT_THAT(describe(summary), testing::HasSubstr("nothing was timed"));
}

}  // namespace
}  // namespace kw
