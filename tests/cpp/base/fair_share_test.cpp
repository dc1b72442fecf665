#include "base/fair_share.h"

#include <gmock/gmock.h>

#include <thread>
#include <vector>

namespace kw {
namespace {

TEST(FairShare, AFreePlaceGoesToTheOwnerWithTheFewestAndThenToTheFirstToAsk) {
  FairShare share(2);
  const FairShare::Place kept(share, "busy");
  std::vector<std::string_view> served;
  {
    std::vector<std::jthread> threads;
    const FairShare::Place freed(share, "busy");
    for (const std::string_view owner : {"busy", "second", "busy", "third"}) {
      threads.emplace_back([&, owner] {
        const FairShare::Place place(share, owner);
        served.push_back(owner);
      });
      while (share.waiting() < threads.size()) std::this_thread::yield();
    }
  }
  EXPECT_THAT(served, testing::ElementsAre("second", "third", "busy", "busy"));
}

}  // namespace
}  // namespace kw
