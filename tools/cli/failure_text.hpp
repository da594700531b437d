#pragma once

#include <cofab/session.hpp>

#include <fmt/format.h>

namespace cofab::cli {

/// A failure's text, with why the session ended if that adds anything.
inline std::string failure_text(const std::exception& failure, const session& peer) {
  const std::string text = failure.what();
  const bool from_session = peer && dynamic_cast<const std::system_error*>(&failure) != nullptr;
  const std::string reason = from_session ? peer.close_reason() : std::string();
  return text.find(reason) != std::string::npos ? text : fmt::format("{} ({})", text, reason);
}

}  // namespace cofab::cli
