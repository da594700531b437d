// The fields of a plain struct and their names, without help from its author.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

namespace cofab::rpc::detail {

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

template <class T>
inline constexpr bool is_variant = false;
template <class... Choices>
inline constexpr bool is_variant<std::variant<Choices...>> = true;

/// Of a C array or a std::array.
template <class T>
struct array_shape {};
template <class T, std::size_t Size>
struct array_shape<std::array<T, Size>> {
  using element = T;
  static constexpr std::size_t size = Size;
};
template <class T, std::size_t Size>
struct array_shape<T[Size]> : array_shape<std::array<T, Size>> {};  // NOLINT(modernize-avoid-c-arrays)

template <class T>
concept array_like = requires { array_shape<T>::size; };
template <class T>
concept tuple_like = requires { std::tuple_size<T>::value; };

struct any_field {
  template <class T>
  operator T() const;
};

template <class Derived>
struct any_base {
  template <class T>
    requires std::is_base_of_v<T, Derived> && (!std::same_as<T, Derived>)
  operator T() const;
};

template <std::size_t Count>
using count_of = std::integral_constant<std::size_t, Count>;
constexpr std::size_t most_fields = 24;

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

template <class T>
concept has_base = requires { T{any_base<T>()}; };

/// A pair of braces initialises one whole field, even a C array, so the pairs that fit count the fields.
template <class T, std::size_t Count>
inline constexpr bool has_exactly = false;

template <class T, class Visit>
constexpr auto bind_fields(T& /*value*/, Visit visit, count_of<0> /*count*/) {
  return visit();
}

#define COFAB_FIELDS(count, braces, ...)                                                                         \
  template <class T>                                                                                             \
  inline constexpr bool has_exactly<T, count> = requires { T{braces}; } && !requires { T{braces any_field()}; }; \
  template <class T, class Visit>                                                                                \
  constexpr auto bind_fields(T& value, Visit visit, count_of<count>) {                                           \
    auto& [__VA_ARGS__] = value;                                                                                 \
    return visit(__VA_ARGS__);                                                                                   \
  }
// clang-format off
#define COFAB_1 {},
#define COFAB_2 COFAB_1 COFAB_1
#define COFAB_4 COFAB_2 COFAB_2
#define COFAB_8 COFAB_4 COFAB_4
#define COFAB_16 COFAB_8 COFAB_8
COFAB_FIELDS(1, COFAB_1, a)
COFAB_FIELDS(2, COFAB_2, a, b)
COFAB_FIELDS(3, COFAB_2 COFAB_1, a, b, c)
COFAB_FIELDS(4, COFAB_4, a, b, c, d)
COFAB_FIELDS(5, COFAB_4 COFAB_1, a, b, c, d, e)
COFAB_FIELDS(6, COFAB_4 COFAB_2, a, b, c, d, e, f)
COFAB_FIELDS(7, COFAB_4 COFAB_2 COFAB_1, a, b, c, d, e, f, g)
COFAB_FIELDS(8, COFAB_8, a, b, c, d, e, f, g, h)
COFAB_FIELDS(9, COFAB_8 COFAB_1, a, b, c, d, e, f, g, h, i)
COFAB_FIELDS(10, COFAB_8 COFAB_2, a, b, c, d, e, f, g, h, i, j)
COFAB_FIELDS(11, COFAB_8 COFAB_2 COFAB_1, a, b, c, d, e, f, g, h, i, j, k)
COFAB_FIELDS(12, COFAB_8 COFAB_4, a, b, c, d, e, f, g, h, i, j, k, l)
COFAB_FIELDS(13, COFAB_8 COFAB_4 COFAB_1, a, b, c, d, e, f, g, h, i, j, k, l, m)
COFAB_FIELDS(14, COFAB_8 COFAB_4 COFAB_2, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
COFAB_FIELDS(15, COFAB_8 COFAB_4 COFAB_2 COFAB_1, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
COFAB_FIELDS(16, COFAB_16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
COFAB_FIELDS(17, COFAB_16 COFAB_1, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
COFAB_FIELDS(18, COFAB_16 COFAB_2, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
COFAB_FIELDS(19, COFAB_16 COFAB_2 COFAB_1, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
COFAB_FIELDS(20, COFAB_16 COFAB_4, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
COFAB_FIELDS(21, COFAB_16 COFAB_4 COFAB_1, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
COFAB_FIELDS(22, COFAB_16 COFAB_4 COFAB_2, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
COFAB_FIELDS(23, COFAB_16 COFAB_4 COFAB_2 COFAB_1, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
COFAB_FIELDS(24, COFAB_16 COFAB_8, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
// clang-format on
#undef COFAB_1
#undef COFAB_2
#undef COFAB_4
#undef COFAB_8
#undef COFAB_16
#undef COFAB_FIELDS

/// For a struct with a field that a pair of braces cannot initialise.
template <class T, class... Found>
consteval std::size_t count_initialisers() {
  if constexpr (sizeof...(Found) <= most_fields && requires { T{Found()..., any_field()}; }) {
    return count_initialisers<T, Found..., any_field>();
  } else {
    return sizeof...(Found);
  }
}

#pragma GCC diagnostic pop

template <class T, std::size_t Count = 1>
consteval std::size_t count_fields() {
  if constexpr (Count > most_fields) {
    return count_initialisers<T>();
  } else if constexpr (has_exactly<T, Count>) {
    return Count;
  } else {
    return count_fields<T, Count + 1>();
  }
}

/// A struct whose fields a structured binding reaches.
template <class T>
concept plain_struct =
    std::is_class_v<T> && std::is_aggregate_v<T> && !tuple_like<T> && !has_base<T> && count_fields<T>() <= most_fields;

/// Calls `visit` with the fields of a plain struct, or the elements of a pair or tuple.
template <class T, class Visit>
constexpr auto with_fields(T& value, Visit visit) {
  if constexpr (tuple_like<std::remove_const_t<T>>) {
    return std::apply(visit, value);
  } else {
    return bind_fields(value, visit, count_of<count_fields<std::remove_const_t<T>>()>());
  }
}

template <class... Types>
struct type_list {};

struct list_types {
  template <class... Fields>
  type_list<Fields...> operator()(const Fields&... /*fields*/) const {
    return {};
  }
};

template <class T>
using field_types = decltype(with_fields(std::declval<const T&>(), list_types()));

/// Never holds a `T`. It gives the fields addresses, which a compiler spells with their names.
template <class T>
union specimen {
  constexpr specimen() noexcept : none() {}
  constexpr ~specimen() {}  // NOLINT(modernize-use-equals-default): that one would be deleted

  char none;
  T value;
};
template <class T>
inline specimen<T> specimen_of;

template <class Field>
struct field_address {
  const Field* field;
};

template <class T, std::size_t Index>
constexpr auto address_of_field() {
  return with_fields(std::as_const(specimen_of<T>.value), []<class... Fields>(const Fields&... each) {
    return std::get<Index>(std::tuple<field_address<Fields>...>(field_address<Fields>{__builtin_addressof(each)}...));
  });
}

/// A text in which the compiler has spelt `Value` last.
template <auto Value>
constexpr const char* spelling_of() noexcept {
  return __PRETTY_FUNCTION__;
}

/// It has fields, and none is a reference, a bit-field or packed.
template <class T>
concept addressable =
    plain_struct<T> && count_fields<T>() != 0 && requires { spelling_of<address_of_field<T, 0>()>(); };

/// Makes `value` of fields that `read(field)` fills, in their order.
template <class T, class Read>
void fill_fields(T& value, Read read) {
  static_assert(std::is_move_assignable_v<T>, "a field that is a reference or const cannot be decoded into");
  if constexpr (tuple_like<T> || addressable<T>) {
    with_fields(value, [&read](auto&... each) { (read(each), ...); });
  } else {
    const auto filled = [&read](auto field) {
      read(field);
      return field;
    };
    value = [&filled]<class... Fields>(type_list<Fields...>) {
      static_cast<void>(filled);
      return T{filled(Fields{})...};
    }(field_types<T>());
  }
}

}  // namespace cofab::rpc::detail
