#pragma once

#include <string>
#include <vector>

// What `-o` must never replace. Call these before any long work. Empty names are passed over.
namespace kw {

/// Throws a UserError if `output` is a folder, cannot be written, is one of `inputs` by any link, is an imported
/// dataset or a database, or lies among the state folder's files.
void check_output_file(const std::string& output, const std::vector<std::string>& inputs);

/// Throws a UserError if `output` is a file, cannot be written, or lies among the state folder's files.
void check_output_folder(const std::string& output);

}  // namespace kw
