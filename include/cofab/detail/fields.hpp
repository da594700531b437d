// The fields of a plain struct, without help from its author.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

namespace cofab::rpc::detail {

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

template <class T>
inline constexpr bool is_std_array = false;
template <class T, std::size_t Size>
inline constexpr bool is_std_array<std::array<T, Size>> = true;

template <class T>
concept tuple_like = requires { std::tuple_size<T>::value; };

struct any_field {
  template <class T>
  operator T() const;
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

template <class T, class Field, std::size_t... Index>
consteval bool takes_initialisers(std::index_sequence<Index...> /*count*/) {
  return requires { T{(static_cast<void>(Index), std::declval<Field>())...}; };
}

/// How many `Field`s an aggregate can be made from. Each element of a C array counts as one.
template <class T, class Field = any_field, std::size_t Found = 0, std::size_t Step = 1>
consteval std::size_t count_initialisers() {
  constexpr std::size_t most = 8192;
  if constexpr (Step == 0 || Found >= most) {
    return Found;
  } else if constexpr (takes_initialisers<T, Field>(std::make_index_sequence<Found + Step>())) {
    return count_initialisers<T, Field, Found + Step, Found + 1 == Step ? 2 * Step : Step / 2>();
  } else {
    return count_initialisers<T, Field, Found, Step / 2>();
  }
}

template <class Visit>
struct visited_field {
  Visit* visit;

  template <class T>
    requires std::is_trivially_copyable_v<T>
  operator T() const {
    (*visit)(std::type_identity<T>());
    return std::bit_cast<T>(std::array<std::byte, sizeof(T)>{});
  }
};

/// Calls `visit(std::type_identity<Field>)` for each field of a trivially copyable aggregate. Unlike a structured
/// binding, this copes with C arrays, bit-fields, unions and base classes.
template <class T, class Visit>
void visit_field_types(Visit& visit) {
  using field = visited_field<Visit>;
  [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    [[maybe_unused]] const T made{(static_cast<void>(Index), field{&visit})...};
  }(std::make_index_sequence<count_initialisers<T, field>()>());
}

#pragma GCC diagnostic pop

/// References to the fields of an aggregate, or the elements of a pair, tuple or array.
template <class T>
auto tie_fields(T& value) {
  using bare = std::remove_const_t<T>;
  if constexpr (tuple_like<bare>) {
    return std::apply([](auto&... element) { return std::tie(element...); }, value);
  } else {
    constexpr std::size_t count = count_initialisers<bare>();
    static_assert(count <= 24,
                  "a struct is encoded by itself only up to 24 fields: nest some, or specialise rpc::codec");
#define COFAB_TIE(fields, ...)       \
  if constexpr (count == (fields)) { \
    auto& [__VA_ARGS__] = value;     \
    return std::tie(__VA_ARGS__);    \
  } else
    // clang-format off
    COFAB_TIE(1, a)
    COFAB_TIE(2, a, b)
    COFAB_TIE(3, a, b, c)
    COFAB_TIE(4, a, b, c, d)
    COFAB_TIE(5, a, b, c, d, e)
    COFAB_TIE(6, a, b, c, d, e, f)
    COFAB_TIE(7, a, b, c, d, e, f, g)
    COFAB_TIE(8, a, b, c, d, e, f, g, h)
    COFAB_TIE(9, a, b, c, d, e, f, g, h, i)
    COFAB_TIE(10, a, b, c, d, e, f, g, h, i, j)
    COFAB_TIE(11, a, b, c, d, e, f, g, h, i, j, k)
    COFAB_TIE(12, a, b, c, d, e, f, g, h, i, j, k, l)
    COFAB_TIE(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
    COFAB_TIE(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
    COFAB_TIE(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
    COFAB_TIE(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
    COFAB_TIE(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
    COFAB_TIE(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
    COFAB_TIE(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
    COFAB_TIE(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
    COFAB_TIE(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
    COFAB_TIE(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
    COFAB_TIE(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
    COFAB_TIE(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
    return std::tie();
    // clang-format on
#undef COFAB_TIE
  }
}

}  // namespace cofab::rpc::detail
