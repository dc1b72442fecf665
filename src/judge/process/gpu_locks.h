#pragma once

#include <cstdint>
#include <stop_token>
#include <string>

#include "judge/process/descriptor.h"

// Turns and memory on one GPU among the processes of a machine, as locks on the bytes of one file. The kernel drops
// them with their descriptor, so a process that dies holds nothing. One that is merely stopped is waited for only so
// long. An empty `path`, or one that cannot be opened, gives an empty descriptor at once.
namespace kw {

/// The same for every user of the machine.
std::string lock_file_of(const std::string& gpu_id);

Descriptor lock_turn(const std::string& path, bool is_exclusive);

/// Among the first `capacity` bytes of the device. All of the device, if `bytes` is that much or more.
Descriptor lock_memory(const std::string& path, int64_t bytes, int64_t capacity, const std::stop_token& stop);

/// A child that was forked meanwhile has a copy of the descriptor, so closing it would not do.
void unlock(Descriptor& locks);

}  // namespace kw
