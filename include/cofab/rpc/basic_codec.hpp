// What a codec is, and the codecs for text and bytes. Include <cofab/rpc/codec.hpp>, which has all the others too.
#pragma once

#include <concepts>
#include <cstring>
#include <limits>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <cofab/detail/asio.hpp>
#include <cofab/detail/block_cache.hpp>
#include <cofab/detail/fields.hpp>
#include <cofab/detail/handle.hpp>
#include <cofab/error.hpp>
#include <cofab/message.hpp>
#include <cofab/remote_region.hpp>

namespace cofab::rpc {

class output;

namespace detail {
using namespace cofab::detail;

/// The whole message so far, with its header.
inline std::span<std::byte> bytes_of(const output& message) noexcept;
/// Adds `count` bytes of whatever the heap held, for code that fills them all.
inline std::span<std::byte> unfilled(output& message, std::size_t count);
/// An empty one, with room for most messages.
inline output usual_output();
}  // namespace detail

/// The message that a codec adds its bytes to.
class output {
 public:
  output() = default;
  output(output&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        capacity_(std::exchange(other.capacity_, 0)) {}
  output& operator=(output other) noexcept {
    swap(other);
    return *this;
  }
  ~output() {
    if (data_) detail::release_block(data_, capacity_);
  }

  /// Adds `count` zeros, which the caller may overwrite until it adds more.
  [[nodiscard]] std::span<std::byte> extend(std::size_t count) {
    const std::span<std::byte> added = detail::unfilled(*this, count);
    if (count != 0) std::memset(added.data(), 0, count);
    return added;
  }

  /// Adds a copy of `more`.
  void append(std::span<const std::byte> more) {
    if (!more.empty()) std::memcpy(detail::unfilled(*this, more.size()).data(), more.data(), more.size());
  }

 private:
  friend std::span<std::byte> detail::bytes_of(const output& message) noexcept;
  friend std::span<std::byte> detail::unfilled(output& message, std::size_t count);
  friend output detail::usual_output();

  static constexpr std::size_t least_capacity = 256;

  void grow(std::size_t count);
  void swap(output& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

std::span<std::byte> detail::bytes_of(const output& message) noexcept { return {message.data_, message.size_}; }

std::span<std::byte> detail::unfilled(output& message, std::size_t count) {
  if (count > message.capacity_ - message.size_) message.grow(count);
  return {message.data_ + std::exchange(message.size_, message.size_ + count), count};
}

output detail::usual_output() {
  output made;
  made.data_ = static_cast<std::byte*>(allocate_block(made.capacity_ = output::least_capacity));
  return made;
}

/// A result as the bytes that arrived, without a copy. It owns them.
class payload {
 public:
  payload() = default;

  /// In bytes.
  [[nodiscard]] std::size_t size() const noexcept { return bytes().size(); }
  /// They last as long as the payload.
  [[nodiscard]] std::span<const std::byte> bytes() const noexcept {
    return whole_.size() > skipped_ ? whole_.bytes().subspan(skipped_) : std::span<const std::byte>{};
  }
  /// The same bytes as characters.
  [[nodiscard]] std::string_view text() const noexcept {
    return {reinterpret_cast<const char*>(bytes().data()), size()};
  }

 private:
  friend struct cofab::detail::internals;
  /// The bytes of `whole` after its first `skipped`.
  payload(message whole, std::size_t skipped) noexcept : whole_(std::move(whole)), skipped_(skipped) {}

  message whole_;
  std::size_t skipped_ = 0;
};

/// Numbers, strings, containers, optionals, variants, tuples and plain structs of those need nothing from you. Nor do
/// enums, `std::chrono` times, remote_region and protobuf messages. A plain struct has up to 24 public fields, and no
/// base. Another trivially copyable class needs a `constexpr` constructor, and no pointer, union, `bool` or padding.
///
/// Bytes that are no value of their type, such as a `bool` of 2, fail with errc::invalid_encoding. An enum with an
/// underlying type has every value of that type. A vector of structs that have no padding is one copy.
///
/// For any other type, specialise this with:
///
///     static void encode(const T& value, rpc::output& out);
///     static T decode(std::span<const std::byte> bytes);  // Throws if they are not a T.
///
/// A call's two ends must both use `T`, unless the codec names a type whose bytes it makes: `using encoded_as = U;`.
template <class T>
struct codec;

namespace detail {

template <class T>
concept text_like =
    std::convertible_to<const T&, std::string_view> && !std::is_array_v<T> && !std::is_null_pointer_v<T>;

template <class T>
concept protobuf_message = requires(T value, const T constant, std::uint8_t* out) {
  { constant.ByteSizeLong() } -> std::same_as<std::size_t>;
  { constant.IsInitialized() } -> std::same_as<bool>;
  constant.SerializeWithCachedSizesToArray(out);
  { value.ParseFromArray(out, 0) } -> std::same_as<bool>;
};

template <class T>
concept asio_buffer = std::derived_from<T, asio::const_buffer> || std::derived_from<T, asio::mutable_buffer>;

/// Throws errc::invalid_encoding.
[[noreturn]] void throw_wrong_size(std::size_t found, const char* relation, std::size_t wanted);

/// Marks the codecs that go by a type's parts. It names the type, so that a user's codec that derives from another
/// type's is not taken for one.
template <class T>
struct built_in_codec {};
template <class T>
concept built_in = std::derived_from<codec<T>, built_in_codec<T>>;

template <class T>
concept view_like = std::ranges::view<T> || asio_buffer<T> || (text_like<T> && std::is_trivially_copyable_v<T>);

}  // namespace detail

/// \cond
template <detail::text_like T>
struct codec<T> {
  static void encode(std::string_view value, output& out) { out.append(std::as_bytes(std::span(value))); }
  static auto decode(std::span<const std::byte> bytes) {
    return T(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }
};

template <detail::asio_buffer T>
struct codec<T> {
  static void encode(const T& buffer, output& out) {
    out.append(detail::for_the_cpu({static_cast<const std::byte*>(buffer.data()), buffer.size()}));
  }
};

template <>
struct codec<remote_region> {
  static void encode(const remote_region& value, output& out) { out.append(value.encode()); }
  static remote_region decode(std::span<const std::byte> bytes) { return remote_region::decode(bytes); }
};

template <>
struct codec<payload> {
  static void encode(const payload& value, output& out) { out.append(value.bytes()); }
};

template <detail::protobuf_message T>
struct codec<T> {
  static void encode(const T& value, output& out) {
    const std::size_t size = value.ByteSizeLong();
    if (size > largest) detail::throw_wrong_size(size, "at most", largest);
    if (!value.IsInitialized()) throw error(errc::invalid_encoding, "a protobuf message lacks a required field");
    value.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(detail::unfilled(out, size).data()));
  }
  static T decode(std::span<const std::byte> bytes) {
    if (bytes.size() > largest) detail::throw_wrong_size(bytes.size(), "at most", largest);
    T value;
    if (!value.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
      throw error(errc::invalid_encoding, "the bytes are not the protobuf message that was expected");
    }
    return value;
  }

 private:
  static constexpr std::size_t largest = std::numeric_limits<int>::max();
};
/// \endcond

}  // namespace cofab::rpc
