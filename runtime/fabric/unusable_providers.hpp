// Why a provider gives cofab no NIC. Errors and `cofab doctor` both say what is found here.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "fabric/handles.hpp"

namespace cofab::detail::fabric {

/// Every provider that libfabric has, and those that cofab looks for.
std::set<std::string> provider_names();

/// What the provider offers if nothing is demanded of it.
std::vector<info_ptr> all_offers_of(const std::string& provider);

/// The names and values of libfabric's variables that are set, and keep NICs from the provider.
std::map<std::string, std::string> hiding_variables(std::string_view provider);

/// For a provider on which no runtime can be made. It is a clause, such as "it finds no active NIC".
std::string why_unusable(const std::string& provider);

}  // namespace cofab::detail::fabric
