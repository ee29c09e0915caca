#pragma once

#include <string>
#include <vector>

/// Returns the exit status. It is apart from `main` so that two programs can link its object.
int run_checks(const std::vector<std::string>& arguments);
