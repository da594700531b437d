// The encoding of values that always take the same number of bytes: numbers, and arrays and structs of those. It has no
// padding, and is one copy where that gives the same bytes and every pattern of them is a value.
#pragma once

#include <algorithm>
#include <bit>

#include <cofab/rpc/basic_codec.hpp>

namespace cofab::rpc::detail {

/// Throws errc::invalid_encoding.
[[noreturn]] void throw_invalid_value(const char* type, std::int64_t found);

template <class T>
consteval bool round_trips() {
  using bytes = std::array<unsigned char, sizeof(T)>;
  bytes pattern{};
  pattern.fill(0x42);
  return std::bit_cast<bytes>(std::bit_cast<T>(pattern)) == pattern;
}

/// A std::complex of floats or doubles, whose bytes clang cannot look at in a constant expression.
template <class T>
concept complex_like = requires(const T value) {
  { value.real() } -> std::floating_point;
  requires sizeof(value.imag()) <= sizeof(double) && sizeof(T) == 2 * sizeof(value.imag());
};

/// For a class whose fields cannot be reached. A constant expression refuses pointers, unions, padding and bools.
template <class T>
concept any_bytes_will_do = std::is_trivially_copyable_v<T> &&
                            (complex_like<T> || requires { requires std::bool_constant<round_trips<T>()>::value; });

/// An enum without an underlying type has only the values that its enumerators need bits for. g++ tells whether those
/// fit a byte, and so are few enough to be searched; it treats the other such enums as their integers.
template <class T>
concept narrow_enum = std::is_enum_v<T> && !requires { T{std::underlying_type_t<T>()}; } &&
                      (requires(T value) { std::uint8_t{value}; } || requires(T value) { std::int8_t{value}; });

/// A value without a name is spelt as a cast, such as "(colour)3]".
consteval bool ends_in_name(std::string_view spelling) {
  return spelling[spelling.find_last_not_of("-0123456789]")] != ')';
}

template <class T, int Value>
concept names = std::bool_constant<ends_in_name(spelling_of<static_cast<T>(Value)>())>::value;

template <narrow_enum T>
constexpr bool is_value_of(std::int64_t number) noexcept {
  constexpr int least = requires(T value) { std::uint8_t{value}; } ? 0 : -128;
  constexpr unsigned bits = []<int... Step>(std::integer_sequence<int, Step...>) {
    const auto magnitude = [](int value) { return static_cast<unsigned>(value < 0 ? ~value : value); };
    return ((names<T, least + Step> ? magnitude(least + Step) : 0U) | ...);
  }(std::make_integer_sequence<int, 256>());
  constexpr std::int64_t limit = std::bit_ceil(bits + 1);
  return number < limit && number >= (least == 0 ? 0 : -limit);
}

/// x87's format, whose 10 bytes lie in 16.
template <class T>
concept extended_float = std::is_floating_point_v<T> && std::numeric_limits<T>::digits == 64;

struct layout {
  std::size_t size = 0;  // 0 if it varies.
  bool whole = false;    // It is the object's bytes, whatever they are.
};

template <class T>
consteval layout layout_of() {
  // NOLINTNEXTLINE(bugprone-branch-clone): the order of the cases matters
  if constexpr (!built_in<T> || !std::is_trivially_copyable_v<T> || std::is_empty_v<T> || view_like<T>) {
    return {};
  } else if constexpr (array_like<T>) {
    constexpr layout each = layout_of<typename array_shape<T>::element>();
    return {each.size * array_shape<T>::size, each.whole && array_shape<T>::size != 0};
  } else if constexpr (std::is_enum_v<T>) {
    return {sizeof(T), !narrow_enum<T> && layout_of<std::underlying_type_t<T>>().whole};
  } else if constexpr (std::is_arithmetic_v<T>) {
    return {extended_float<T> ? 10 : sizeof(T), !extended_float<T> && !std::same_as<T, bool>};
  } else if constexpr (plain_struct<T>) {
    return []<class... Fields>(type_list<Fields...>) -> layout {
      if (((layout_of<Fields>().size == 0) || ...)) return {};
      const std::size_t size = (0 + ... + layout_of<Fields>().size);
      // The sizes of bit-fields say nothing of their padding.
      const bool dense =
          addressable<T> || (std::has_unique_object_representations_v<T> && std::is_move_assignable_v<T>);
      return {size, size == sizeof(T) && dense && (layout_of<Fields>().whole && ...)};
    }(field_types<T>());
  } else if constexpr (is_optional<T> || is_variant<T> || tuple_like<T>) {
    return {};
  } else {
    return any_bytes_will_do<T> ? layout{sizeof(T), true} : layout();
  }
}

template <class T>
inline constexpr std::size_t encoded_size = layout_of<T>().size;
template <class T>
concept fixed_size = encoded_size<T> != 0;
template <class T>
concept copied_whole = layout_of<T>().whole;

/// These two move their pointer past the value.
template <class T>
void store(const T& value, std::byte*& to) noexcept {
  if constexpr (copied_whole<T> || std::is_scalar_v<T>) {
    std::memcpy(std::exchange(to, to + encoded_size<T>), std::addressof(value), encoded_size<T>);
  } else if constexpr (array_like<T>) {
    for (const auto& element : value) detail::store(element, to);
  } else {
    with_fields(value, [&to](const auto&... field) { (detail::store(field, to), ...); });
  }
}

template <class T>
void load(T& value, const std::byte*& from) {
  if constexpr (copied_whole<T>) {
    std::memcpy(static_cast<void*>(std::addressof(value)), std::exchange(from, from + sizeof(T)), sizeof(T));
  } else if constexpr (std::same_as<T, bool>) {
    const int number = std::to_integer<int>(*from++);
    if (number > 1) throw_invalid_value("a bool", number);
    value = number != 0;
  } else if constexpr (std::is_enum_v<T>) {
    std::underlying_type_t<T> number{};
    detail::load(number, from);
    if constexpr (narrow_enum<T>) {
      if (!is_value_of<T>(number)) throw_invalid_value("its enum", number);
    }
    value = static_cast<T>(number);
  } else if constexpr (extended_float<T>) {
    // The significand's leading bit is stored, and is set unless the exponent is 0.
    const int exponent = std::to_integer<int>(from[8]) | ((std::to_integer<int>(from[9]) & 0x7f) << 8);
    if ((std::to_integer<int>(from[7]) >= 0x80) != (exponent != 0))
      throw_invalid_value("the exponent of this long double", exponent);
    std::memcpy(&value, std::exchange(from, from + encoded_size<T>), encoded_size<T>);
  } else if constexpr (array_like<T>) {
    for (auto& element : value) detail::load(element, from);
  } else {
    fill_fields(value, [&from](auto& field) { detail::load(field, from); });
  }
}

}  // namespace cofab::rpc::detail
