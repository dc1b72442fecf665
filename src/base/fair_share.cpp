#include "base/fair_share.h"

#include <algorithm>

namespace kw {

FairShare::Place::Place(FairShare& share, std::string_view owner) : share_(share), owner_(owner) {
  std::unique_lock lock(share_.mutex_);
  share_.queue_.push_back(this);
  share_.hand_out();
  granted_.wait(lock, [&] { return is_held_; });
}

FairShare::Place::~Place() {
  const std::scoped_lock lock(share_.mutex_);
  share_.holders_.erase(entry_);
  share_.hand_out();
}

size_t FairShare::waiting() {
  const std::scoped_lock lock(mutex_);
  return queue_.size();
}

void FairShare::hand_out() {
  if (queue_.empty() || holders_.size() == places_) return;
  const auto next = std::min_element(queue_.begin(), queue_.end(), [&](const Place* left, const Place* right) {
    return holders_.count(left->owner_) < holders_.count(right->owner_);
  });
  Place& place = **next;
  queue_.erase(next);
  place.entry_ = holders_.insert(place.owner_);
  place.is_held_ = true;
  place.granted_.notify_one();
}

}  // namespace kw
