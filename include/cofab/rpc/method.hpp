#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

namespace cofab::rpc {

/// Whether a channel may send a call again that may have run.
enum class repeat : std::uint8_t {
  never,  ///< It is sent again only if it is known not to have run.
  safe,   ///< Running it twice does no harm, so a channel may try again when it cannot know whether it ran.
};

/// A method's name and types, declared once for both ends. Any of the types may be void; with an `Item`, it is a
/// stream.
///
///     constexpr cofab::rpc::method<std::string, std::uint64_t> size_of("size", cofab::rpc::repeat::safe);
template <class Argument, class Result = void, class Item = void>
struct method {
  /// It keeps a view of the name, so a temporary string fails to compile.
  constexpr explicit method(std::string_view called, repeat policy = repeat::never) noexcept
      : name(called), repeats(policy) {}
  /// The name would not outlive it.
  explicit method(std::same_as<std::string> auto&& temporary, repeat policy = repeat::never) = delete;

  std::string_view name;  ///< 1 to 255 bytes.
  repeat repeats;         ///< What a channel may do when the call's session is lost.
};

}  // namespace cofab::rpc
