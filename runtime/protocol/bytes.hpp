// Little-endian integers in and out of bytes.
#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>

namespace cofab::detail::protocol {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian, and nothing swaps bytes");

/// What the peer sent breaks the protocol. The text never includes the peer's bytes, only numbers.
struct violation : std::runtime_error {
  using std::runtime_error::runtime_error;

  /// Why the session ended.
  [[nodiscard]] std::string reason() const { return std::string("the peer broke the protocol: ") + what(); }
};

/// Throws a violation. It is out of line, so that the checks on a message's path are small enough to be inlined.
[[noreturn, gnu::noinline]] inline void refuse(const char* what) { throw violation(what); }

/// The caller has made room.
class writer {
 public:
  explicit writer(std::byte* out) noexcept : out_(out) {}

  template <std::unsigned_integral... T>
  writer& put(T... values) noexcept {
    ((std::memcpy(out_, &values, sizeof values), out_ += sizeof values), ...);
    return *this;
  }

  writer& put_bytes(std::span<const std::byte> bytes) noexcept {
    if (!bytes.empty()) std::memcpy(out_, bytes.data(), bytes.size());
    out_ += bytes.size();
    return *this;
  }

  [[nodiscard]] std::byte* position() const noexcept { return out_; }

 private:
  std::byte* out_;
};

/// Throws a violation in place of reading past the end.
class reader {
 public:
  explicit reader(std::span<const std::byte> in) noexcept : in_(in) {}

  [[gnu::always_inline]] std::span<const std::byte> take(std::size_t count) {
    if (count > in_.size()) refuse("it is cut short");
    const auto taken = in_.first(count);
    in_ = in_.subspan(count);
    return taken;
  }

  template <std::unsigned_integral... T>
  void get(T&... values) {
    [[maybe_unused]] const std::byte* next = take((sizeof values + ... + 0)).data();
    ((values = read_once<T>(next), next += sizeof values), ...);
  }

  [[nodiscard]] std::span<const std::byte> rest() const noexcept { return in_; }

 private:
  // A peer can change shared memory at any time, so the compiler must not load a value again after it was checked.
  template <class T>
  static T read_once(const std::byte* from) noexcept {
    T value;
    std::memcpy(&value, from, sizeof value);
    asm("" : "+r"(value));
    return value;
  }

  std::span<const std::byte> in_;
};

}  // namespace cofab::detail::protocol
