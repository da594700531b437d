// A declared method's types in words, by which its two ends tell whether they agree. What cofab encodes is described by
// its shape, and any other type by its name.
#pragma once

#include <string>
#include <typeinfo>
#include <variant>

#include <cofab/rpc/codec.hpp>

namespace cofab::rpc::detail {

template <class T>
using or_nothing = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

template <class T>
concept byte_like = std::same_as<T, std::byte> || std::same_as<T, char> || std::same_as<T, unsigned char>;

/// It is encoded as the bytes that it holds or names.
template <class T>
concept just_bytes = text_like<T> || asio_buffer<T> || std::same_as<T, payload> ||
                     (std::ranges::contiguous_range<T> && !tuple_like<T> && byte_like<std::ranges::range_value_t<T>> &&
                      std::derived_from<codec<T>, structural_codec<T>>);

template <class T, class... Outer>
std::string describe();

/// For what is copied as it lies in memory.
template <class T>
std::string describe_layout() {
  if constexpr (std::is_enum_v<T>) {
    return describe_layout<std::underlying_type_t<T>>();
  } else if constexpr (std::same_as<T, bool>) {
    return "bool";
  } else if constexpr (std::is_arithmetic_v<T>) {
    const bool is_signed = std::is_signed_v<T> && !byte_like<T>;
    return (std::is_floating_point_v<T> ? 'f' : is_signed ? 'i' : 'u') + std::to_string(8 * sizeof(T));
  } else if constexpr (is_optional<T>) {
    return describe_layout<typename T::value_type>() + '?';
  } else if constexpr (is_std_array<T>) {
    return describe_layout<typename T::value_type>() + '*' + std::to_string(std::tuple_size_v<T>);
  } else if constexpr (std::is_aggregate_v<T>) {
    std::string fields;
    auto add = [&fields]<class Field>(std::type_identity<Field>) { (fields += describe_layout<Field>()) += ' '; };
    visit_field_types<T>(add);
    return '<' + fields + std::to_string(sizeof(T)) + '>';
  } else {
    return typeid(T).name();
  }
}

/// `Outer` are the types that `T` is a part of.
template <class T, class... Outer>
std::string describe() {
  if constexpr (just_bytes<T>) {
    return "bytes";
  } else if constexpr ((std::same_as<T, Outer> || ...)) {
    return "...";
  } else if constexpr (fixed_size<T>) {
    return describe_layout<T>();
  } else if constexpr (!std::derived_from<codec<T>, structural_codec<T>>) {
    return typeid(T).name();
  } else if constexpr (is_optional<T>) {
    return describe<typename T::value_type, T, Outer...>() + " or none";
  } else if constexpr (container<T> || std::ranges::view<T>) {
    return '[' + describe<typename element_of<T>::type, T, Outer...>() + ']';
  } else {
    return []<class... Field>(std::type_identity<std::tuple<Field&...>>) {
      std::string fields;
      (((fields += fields.empty() ? "" : ", ") += describe<std::remove_const_t<Field>, T, Outer...>()), ...);
      return '{' + fields + '}';
    }(std::type_identity<decltype(tie_fields(std::declval<T&>()))>());
  }
}

struct signature {
  /// `items` is empty unless it is a stream.
  signature(const std::string& argument, const std::string& result, std::string items);

  std::string item;
  std::string text;
  std::uint64_t hash;  // Never 0.
};

template <class Argument, class Result, class Item>
const signature& signature_of() {
  static const signature made(describe<or_nothing<Argument>>(), describe<or_nothing<Result>>(),
                              std::is_void_v<Item> ? "" : describe<or_nothing<Item>>());
  return made;
}

template <class T>
const std::string& description_of() {
  static const std::string made = describe<T>();
  return made;
}

}  // namespace cofab::rpc::detail
