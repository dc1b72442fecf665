#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// The file's bytes. Throws a UserError that names the file and the cause.
std::string read_file(const std::string& path);

/// Whether it is a device, a pipe or a descriptor such as /dev/stdout, which is written to and never replaced.
bool is_stream(const std::string& path);

/// Replaces the file in one step, as a StagedFile does: neither a reader nor a crash ever sees half of it.
void write_file(const std::string& path, std::string_view contents);

/// Makes the folders that lead to `path`. A failure shows when the file is opened.
void make_parent_folder(const std::string& path);

/// Adds `line` and a newline with one write, so that processes appending to one file never interleave.
void append_line(const std::string& path, std::string_view line);

/// The whole lines of a growing file that follow its first `bytes_read`, which is moved past them. None if it is
/// absent.
std::vector<std::string> read_new_lines(const std::string& path, size_t& bytes_read);

/// Empty if it is not set.
std::string environment_variable(const std::string& name);

/// Where caches and the archive live: $KERNELWRIGHT_HOME, else "kernelwright" in the XDG state folder.
std::string state_folder();

}  // namespace kw
