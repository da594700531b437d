// How arguments and results become bytes.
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
#include <cofab/error.hpp>
#include <cofab/message.hpp>
#include <cofab/remote_region.hpp>

namespace cofab::rpc {

class output;

namespace detail {
using namespace cofab::detail;

/// The whole message so far, with its header.
inline std::span<std::byte> bytes_of(const output& message) noexcept;
}  // namespace detail

/// The message that a codec adds its bytes to.
class output {
 public:
  output() = default;
  output(output&& other) noexcept { swap(other); }
  output& operator=(output other) noexcept {
    swap(other);
    return *this;
  }
  ~output() {
    if (data_) detail::release_block(data_, capacity_);
  }

  /// Adds `count` bytes, all of which the caller must fill before it adds more.
  [[nodiscard]] std::span<std::byte> extend(std::size_t count) {
    if (count > capacity_ - size_) grow(count);
    return {data_ + std::exchange(size_, size_ + count), count};
  }

  /// Adds a copy of `more`.
  void append(std::span<const std::byte> more) {
    if (!more.empty()) std::memcpy(extend(more.size()).data(), more.data(), more.size());
  }

 private:
  friend std::span<std::byte> detail::bytes_of(const output& message) noexcept;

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

/// A result as the bytes that arrived, without a copy. It owns them.
class payload {
 public:
  payload() = default;

  [[nodiscard]] std::size_t size() const noexcept { return bytes().size(); }
  [[nodiscard]] std::span<const std::byte> bytes() const noexcept {
    return whole_.size() > skipped_ ? whole_.bytes().subspan(skipped_) : std::span<const std::byte>{};
  }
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

/// Numbers, strings, containers, optionals, tuples and plain structs of those need nothing from you. For any other
/// type, specialise this with:
///
///     static void encode(const T& value, rpc::output& out);
///     static T decode(std::span<const std::byte> bytes);  // Throws if they are not a T.
template <class T>
struct codec;

namespace detail {

template <class T>
concept text_like = std::convertible_to<const T&, std::string_view>;

template <class T>
concept protobuf_message = requires(T value, const T constant, std::uint8_t* out) {
  { constant.ByteSizeLong() } -> std::same_as<std::size_t>;
  { constant.IsInitialized() } -> std::same_as<bool>;
  constant.SerializeWithCachedSizesToArray(out);
  { value.ParseFromArray(out, 0) } -> std::same_as<bool>;
};

template <class T>
concept asio_buffer = std::derived_from<T, asio::const_buffer> || std::derived_from<T, asio::mutable_buffer>;

/// Pointers, views and most completion tokens are trivially copyable too, but their bytes mean nothing to a peer.
template <class T>
concept plain_value = std::is_trivially_copyable_v<T> && std::is_default_constructible_v<T> && !std::is_empty_v<T> &&
                      !std::is_pointer_v<T> && !std::ranges::view<T> && !text_like<T> && !asio_buffer<T>;

/// Not every byte is a bool.
template <class T>
concept plain_element = plain_value<T> && !std::same_as<T, bool>;

/// Throws errc::invalid_encoding.
[[noreturn]] void throw_wrong_size(std::size_t found, const char* relation, std::size_t wanted);

/// These mark cofab's own codecs: one that copies an object's bytes, and one that goes by its elements. They name
/// the type, so that a user's codec that derives from another type's is not taken for one.
template <class T>
struct copying_codec {};
template <class T>
struct structural_codec {};

template <class T>
concept view_like = std::ranges::view<T> || asio_buffer<T> || (text_like<T> && std::is_trivially_copyable_v<T>);

template <class Field>
void refuse_view() {
  static_assert(!view_like<Field>,
                "a view inside a struct or container means nothing to a peer: use a string or a vector");
}

/// Fails to compile if there is a view among the bytes of `T`.
template <class T>
struct without_views {
  template <class Field>
  void operator()(std::type_identity<Field> /*field*/) const {
    if constexpr (std::ranges::view<Field> || asio_buffer<Field> || std::same_as<Field, const char*>)
      refuse_view<Field>();
    without_views<Field>::check();
  }

  static void check() {
    if constexpr (is_optional<T> || is_std_array<T>) {
      without_views()(std::type_identity<typename T::value_type>());
    } else if constexpr (std::is_aggregate_v<T> && std::is_class_v<T>) {
      static_cast<void>(&visit_field_types<T, without_views>);
    }
  }
};

}  // namespace detail

template <detail::text_like T>
struct codec<T> {
  static void encode(std::string_view value, output& out) { out.append(std::as_bytes(std::span(value))); }
  static auto decode(std::span<const std::byte> bytes) {
    return T(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }
};

template <detail::plain_value T>
struct codec<T> : detail::copying_codec<T> {
  static void encode(const T& value, output& out) {
    detail::without_views<T>::check();
    out.append(std::as_bytes(std::span(&value, 1)));
  }
  static auto decode(std::span<const std::byte> bytes) {
    detail::without_views<T>::check();
    if (bytes.size() != sizeof(T)) detail::throw_wrong_size(bytes.size(), "exactly", sizeof(T));
    T value;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }
};

template <>
struct codec<bool> : detail::copying_codec<bool> {
  static void encode(bool value, output& out) { out.extend(1)[0] = static_cast<std::byte>(value); }
  static bool decode(std::span<const std::byte> bytes) { return codec<std::byte>::decode(bytes) != std::byte{0}; }
};

template <detail::plain_element T>
struct codec<std::vector<T>> : detail::structural_codec<std::vector<T>> {
  static void encode(const std::vector<T>& values, output& out) {
    detail::without_views<T>::check();
    out.append(std::as_bytes(std::span(values)));
  }
  static std::vector<T> decode(std::span<const std::byte> bytes) {
    detail::without_views<T>::check();
    if (bytes.size() % sizeof(T) != 0) detail::throw_wrong_size(bytes.size(), "a multiple of", sizeof(T));
    std::vector<T> values(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
};

template <class T, std::size_t Extent>
  requires detail::plain_element<std::remove_const_t<T>>
struct codec<std::span<T, Extent>> : detail::structural_codec<std::span<T, Extent>> {
  static void encode(std::span<T, Extent> values, output& out) {
    detail::without_views<std::remove_const_t<T>>::check();
    out.append(std::as_bytes(values));
  }
  static std::span<const std::byte> decode(std::span<const std::byte> bytes)
    requires std::same_as<std::span<T, Extent>, std::span<const std::byte>>
  {
    return bytes;
  }
};

template <detail::asio_buffer T>
struct codec<T> {
  static void encode(const T& buffer, output& out) {
    out.append({static_cast<const std::byte*>(buffer.data()), buffer.size()});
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
    value.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(out.extend(size).data()));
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

}  // namespace cofab::rpc

#include <cofab/detail/composite_codec.hpp>
