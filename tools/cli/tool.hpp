// The whole command-line tool, for the `cofab` program and for `python -m cofab`.
#pragma once

namespace cofab::cli {

/// Takes what `main` does, and returns the exit status. It may fork, and change the process's signals and limits.
int run_tool(int argc, const char* const* argv) noexcept;

}  // namespace cofab::cli
