#include "judge/process/gpu_locks.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <functional>
#include <thread>
#include <vector>

#include "judge/process/clock.h"

namespace kw {
namespace {

// Whoever waits holds a queue's byte meanwhile, so that no stream of later comers keeps it out.
constexpr off_t turn_queue = 0;
constexpr off_t turn = 1;
constexpr off_t memory_queue = 2;
constexpr off_t first_unit = 3;
constexpr int64_t unit_bytes = int64_t{256} << 20;
constexpr double patience_s = 600;

Descriptor open_locks(const std::string& path) {
  constexpr int flags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  if (path.empty()) return {};
  // In a sticky folder, O_CREAT is refused on another user's file even if it exists.
  if (Descriptor made(open(path.c_str(), flags | O_CREAT | O_EXCL, 0666)); made) fchmod(made.get(), 0666);
  return Descriptor(open(path.c_str(), flags));
}

/// A file system without such locks has nobody to wait for. A `length` of 0 runs to the end.
bool set(const Descriptor& file, short type, off_t start, off_t length = 1) {
  flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
  return fcntl(file.get(), F_OFD_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

void wait_in_queue(const Descriptor& file, off_t queue, const std::stop_token& stop,
                   const std::function<bool()>& take) {
  const double deadline = steady_seconds() + patience_s;
  while (!(set(file, F_WRLCK, queue) && take()) && steady_seconds() < deadline && !stop.stop_requested())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  set(file, F_UNLCK, queue);
}

}  // namespace

std::string lock_file_of(const std::string& gpu_id) { return "/tmp/kernelwright-gpu-" + gpu_id + ".lock"; }

Descriptor lock_turn(const std::string& path, bool is_exclusive) {
  Descriptor file = open_locks(path);
  if (file) wait_in_queue(file, turn_queue, {}, [&] { return set(file, is_exclusive ? F_WRLCK : F_RDLCK, turn); });
  return file;
}

Descriptor lock_memory(const std::string& path, int64_t bytes, int64_t capacity, const std::stop_token& stop) {
  Descriptor file = open_locks(path);
  if (!file) return file;
  std::vector<bool> is_held(std::max<int64_t>(0, capacity / unit_bytes));
  int64_t missing = (bytes + unit_bytes - 1) / unit_bytes;
  const bool takes_all = missing >= std::ssize(is_held);
  wait_in_queue(file, memory_queue, stop, [&] {
    if (takes_all) return set(file, F_WRLCK, first_unit, 0);
    for (off_t unit = 0; unit < std::ssize(is_held) && missing > 0; ++unit) {
      if (is_held[unit] || !set(file, F_WRLCK, first_unit + unit)) continue;
      is_held[unit] = true;
      --missing;
    }
    return missing == 0;
  });
  return file;
}

void unlock(Descriptor& locks) {
  if (locks) set(locks, F_UNLCK, 0, 0);
  locks = {};
}

}  // namespace kw
