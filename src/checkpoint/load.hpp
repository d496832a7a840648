#pragma once

#include "checkpoint/contents.hpp"
#include "checkpoint/source.hpp"

namespace meshard::detail {

/// Collective. Checks, writes between the owners' hooks, and finishes. Each step must throw on all
/// ranks or none. The error then says whether the state was touched.
void overwrite(const Contents& contents, const std::function<void()>& check,
               const std::function<void()>& write, const std::function<void()>& finish = {});

/// Takes the sections that the state has.
using OpenSource = std::function<std::unique_ptr<Source>(const std::vector<std::string>&)>;

/// Collective.
LoadReport load_from(const Contents& contents, const OpenSource& open, const LoadOptions& options);

/// Collective. Tells the owners which names of each section a load has.
void prepare_owners(
    const Contents& contents,
    const std::function<bool(const std::string& section, const std::string& name)>& is_stored);

}  // namespace meshard::detail
