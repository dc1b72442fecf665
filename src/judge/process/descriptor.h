#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace kw {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

std::pair<Descriptor, Descriptor> socket_pair(int type);

/// The reading end, then the writing end.
std::pair<Descriptor, Descriptor> pipe_ends();

/// Sends what fits of `bytes`, with `descriptors` attached. Returns how much that was, or -1 as send(2) does.
long send_some(const Descriptor& socket, std::string_view bytes, std::span<const int> descriptors, int flags);

/// Appends what has arrived to `bytes`, and keeps a descriptor that came with it. False at the end of the stream.
bool receive_some(const Descriptor& socket, std::string& bytes, Descriptor& attached);

}  // namespace kw
