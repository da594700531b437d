// A call's types in words, by which its two ends tell whether they agree. What cofab encodes is described by its shape
// and the names of its fields, and any other type by its name.
#pragma once

#include <string>
#include <typeinfo>
#include <variant>

#include <cofab/rpc/codec.hpp>

namespace cofab::rpc::detail {

template <class T>
using or_nothing = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

/// The type whose encoding `T` has.
template <class T>
struct encoding_of : std::type_identity<T> {};
template <class T>
  requires requires { typename codec<T>::encoded_as; }
struct encoding_of<T> : std::type_identity<typename codec<T>::encoded_as> {};

template <class T>
concept byte_like = std::same_as<T, std::byte> || std::same_as<T, char> || std::same_as<T, unsigned char>;

template <class T>
concept byte_range = std::ranges::contiguous_range<T> && byte_like<std::ranges::range_value_t<T>> && built_in<T>;

/// It is encoded as the bytes that it holds or names, however many they are.
template <class T>
concept just_bytes = text_like<T> || asio_buffer<T> || std::same_as<T, payload> || (byte_range<T> && !array_like<T>);

/// Bytes that are neither text nor numbers, and so may be the encoding of anything.
template <class T>
concept raw_bytes = asio_buffer<T> || std::same_as<T, payload> ||
                    (just_bytes<T> && std::same_as<std::ranges::range_value_t<T>, std::byte>);

/// Adds "name: " for a field, given the `spelling_of` its address.
void add_field_name(std::string& text, std::string_view spelling);

template <class T, class... Outer>
std::string describe();

template <class T, class... Outer, class... Fields, std::size_t... Index>
std::string describe_fields(type_list<Fields...> /*fields*/, std::index_sequence<Index...> /*numbers*/) {
  std::string text;
  [[maybe_unused]] const auto add = [&text]<class Field, std::size_t Number>(type_list<Field>, count_of<Number>) {
    if (Number != 0) text += ", ";
    if constexpr (!tuple_like<T>) {
      if constexpr (addressable<T>) add_field_name(text, spelling_of<address_of_field<T, Number>()>());
    }
    text += describe<Field, T, Outer...>();
  };
  (add(type_list<Fields>(), count_of<Index>()), ...);
  return '{' + text + '}';
}

/// `Outer` are the types that `T` is a part of.
template <class T, class... Outer>
std::string describe() {
  if constexpr (!std::same_as<typename encoding_of<T>::type, T>) {
    // As a field, what a user's codec writes has a length even if its size is fixed.
    using encoding = typename encoding_of<T>::type;
    return (sizeof...(Outer) != 0 && fixed_size<encoding> ? "sized " : "") + describe<encoding, Outer...>();
  } else if constexpr (just_bytes<T>) {
    return "bytes";
  } else if constexpr ((std::same_as<T, Outer> || ...)) {
    return "...";
  } else if constexpr (!built_in<T>) {  // NOLINT(bugprone-branch-clone): the order of the cases matters
    return typeid(T).name();
  } else if constexpr (std::is_enum_v<T>) {
    return describe<std::underlying_type_t<T>>();
  } else if constexpr (std::same_as<T, bool>) {
    return "bool";
  } else if constexpr (std::is_arithmetic_v<T>) {
    const bool is_signed = std::is_signed_v<T> && !byte_like<T>;
    return (std::is_floating_point_v<T> ? 'f' : is_signed ? 'i' : 'u') + std::to_string(8 * encoded_size<T>);
  } else if constexpr (is_optional<T>) {
    return describe<typename T::value_type, T, Outer...>() + " or none";
  } else if constexpr (is_variant<T>) {
    return []<class... Choices>(type_list<std::variant<Choices...>>) {
      return (std::string("(one of") + ... + (' ' + describe<Choices, T, Outer...>())) + ')';
    }(type_list<T>());
  } else if constexpr (array_like<T>) {
    return '[' + describe<typename element_of<T>::type, T, Outer...>() + "; " + std::to_string(array_shape<T>::size) +
           ']';
  } else if constexpr (container<T> || std::ranges::view<T>) {
    return '[' + describe<typename element_of<T>::type, T, Outer...>() + ']';
  } else if constexpr (tuple_like<T> || plain_struct<T>) {
    return []<class... Fields>(type_list<Fields...> fields) {
      return describe_fields<T, Outer...>(fields, std::index_sequence_for<Fields...>());
    }(field_types<T>());
  } else {
    return typeid(T).name();
  }
}

struct description {
  description(std::string words, bool is_raw);

  std::string text;
  std::uint32_t hash;  // Never 0.
  bool raw;
};

template <class T>
const description& description_of() {
  using encoding = typename encoding_of<or_nothing<T>>::type;
  static const description made(describe<encoding>(), raw_bytes<encoding>);
  return made;
}

/// What a declaration without an `Item` says of items.
const description& no_items();

/// Of `T`, unless that is raw bytes.
template <class T>
const description* typed_description() {
  if constexpr (raw_bytes<typename encoding_of<or_nothing<T>>::type>) {
    return nullptr;
  } else {
    return &description_of<T>();
  }
}

/// What one end says of a call. A part that is null agrees with anything.
struct signature {
  const description* argument = nullptr;
  const description* result = nullptr;
  const description* item = nullptr;
};

template <class Argument, class Result, class Item>
signature declared_signature() {
  const auto declared = []<class T>(type_list<T>) { return std::same_as<T, payload> ? nullptr : &description_of<T>(); };
  return {declared(type_list<Argument>()), declared(type_list<Result>()),
          std::is_void_v<Item> ? &no_items() : declared(type_list<Item>())};
}

/// Of a call by a plain name. Bytes and text reach any handler, and a result of void takes any result.
template <class Argument, class Result, class Item>
signature inferred_signature() {
  using sent = typename encoding_of<Argument>::type;
  signature made;
  if constexpr (!just_bytes<sent> && !byte_range<sent>) made.argument = &description_of<Argument>();
  if constexpr (!std::is_void_v<Result>) made.result = typed_description<Result>();
  made.item = typed_description<Item>();
  return made;
}

/// What is sent for an argument or item. A char array is all of it, less the zero that ends a string literal.
template <class T>
decltype(auto) as_sent(T& given) noexcept {
  if constexpr (std::is_array_v<T> && std::same_as<std::remove_cv_t<std::remove_extent_t<T>>, char>) {
    static_assert(std::is_const_v<T>,
                  "a mutable char array may hold a shorter text, or bytes that end in a zero: pass a std::string_view "
                  "or asio::buffer(array)");
    constexpr std::size_t size = std::extent_v<T>;
    return std::string_view(given, given[size - 1] == '\0' ? size - 1 : size);
  } else {
    return std::as_const(given);
  }
}

template <class Given>
using sent_type = std::remove_cvref_t<decltype(as_sent(std::declval<Given&>()))>;

/// Inside a co_await expression, g++ 12 destroys the fields of a struct that is made with braces twice. No function
/// can tell such a temporary from another. An operation that returns nothing has a callback, and is not awaited.
template <class Given, class Returned>
constexpr void refuse_temporary() noexcept {
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13
  static_assert(std::is_void_v<Returned> || !std::is_aggregate_v<Given> || std::is_trivially_destructible_v<Given>,
                "g++ 12 destroys a temporary struct twice inside co_await: put it in a variable, and pass that "
                "without std::move");
#endif
}

}  // namespace cofab::rpc::detail
