#pragma once

#include "data/faults/injection.h"
#include "data/record.h"

// Faults in the archive's own passing kernels, whoever wrote them.
namespace kw {

/// Tries mutants of a pass until `options.per_kernel` have shown, or twice as many and four more have been tried.
std::vector<Injection> inject_into(Archive& archive, const Hear& hear, const Record& pass,
                                   const InjectionOptions& options);

/// Likewise for each distinct good answer by one of `options.authors`. The faults that an earlier run has made in one
/// are given again, and it is not judged anew.
std::vector<Injection> inject_into_archive(const DataContext& context, const Hear& hear,
                                           const InjectionOptions& options, int jobs);

}  // namespace kw
