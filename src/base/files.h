#pragma once

#include <string>
#include <string_view>

namespace kw {

/// The file's bytes. Throws a UserError that names the file and the cause.
std::string read_file(const std::string& path);

/// Replaces the file in one step, so that neither a reader nor a crash ever sees half of it. Makes missing folders.
void write_file(const std::string& path, std::string_view contents);

/// Makes the folders that lead to `path`. A failure shows when the file is opened.
void make_parent_folder(const std::string& path);

/// Adds `line` and a newline with one write, so that processes appending to one file never interleave.
void append_line(const std::string& path, std::string_view line);

/// Empty if it is not set.
std::string environment_variable(const std::string& name);

/// Where caches and the archive live: $KERNELWRIGHT_HOME, else "kernelwright" in the XDG state folder.
std::string state_folder();

}  // namespace kw
