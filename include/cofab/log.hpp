#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace cofab {

/// How severe a line of the log is. `COFAB_LOG` takes the same names.
enum class log_level : std::uint8_t {
  debug,    ///< Every event of a connection.
  info,     ///< Such as a lost session.
  warning,  ///< What an operator should look into.
  off,      ///< As the least severe level, it silences the log.
};

/// Receives one line of text, without its newline. Called on runtimes' threads, one call at a time.
/// It must not call into cofab. If it throws, the line goes to standard error.
using log_sink = std::function<void(log_level, std::string_view)>;

/// Replaces the process's sink. An empty one restores the default, which writes to standard error.
void set_log_sink(log_sink sink);

/// Sets the least severe level that reaches the sink, in place of COFAB_LOG. Default: warning.
void set_log_level(log_level level);

}  // namespace cofab
