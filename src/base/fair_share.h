#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <set>
#include <string_view>

namespace kw {

/// A fixed number of places, for threads that each act for an owner. A free place goes to the owner that holds the
/// fewest, and among equals to the thread that came first.
class FairShare {
 public:
  class Place {
   public:
    /// Waits for a place. The owner's name must outlive it.
    Place(FairShare& share, std::string_view owner);
    ~Place();
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;

   private:
    friend FairShare;

    FairShare& share_;
    std::string_view owner_;
    std::condition_variable granted_;
    std::multiset<std::string_view>::iterator entry_;
    bool is_held_ = false;
  };

  explicit FairShare(size_t places) : places_(places) {}

  size_t waiting();

 private:
  void hand_out();

  size_t places_;
  std::mutex mutex_;
  std::multiset<std::string_view> holders_;
  std::list<Place*> queue_;
};

}  // namespace kw
