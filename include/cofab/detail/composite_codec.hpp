// The codec of numbers, structs, tuples, optionals, variants and containers. A field is as fixed_codec.hpp has it if
// its size is fixed, and otherwise a length of 4 bytes and what its own codec writes.
#pragma once

#include <cofab/detail/fixed_codec.hpp>

namespace cofab::rpc {
namespace detail {

template <class T>
concept container = requires(T all, typename T::value_type one) { all.insert(all.end(), std::move(one)); };

/// A map's elements have a constant key, which could not be decoded into.
template <class T>
struct element_of : std::type_identity<typename T::value_type> {};
template <class T>
  requires requires { typename T::mapped_type; }
struct element_of<T> : std::type_identity<std::pair<typename T::key_type, typename T::mapped_type>> {};
template <array_like T>
struct element_of<T> : std::type_identity<typename array_shape<T>::element> {};

template <class Field>
constexpr void refuse_view() noexcept {
  static_assert(!view_like<Field>,
                "a view inside a struct or container means nothing to a peer: use a string or a vector");
}

template <class T>
constexpr void refuse_type() noexcept {
  constexpr bool points = std::is_pointer_v<T> || std::is_member_pointer_v<T> || std::is_null_pointer_v<T>;
  static_assert(!points, "a pointer means nothing to a peer: send what it points to");
  static_assert(points,
                "rpc::codec is not specialised for this type, and it is neither a struct of up to 24 public fields "
                "without a base, nor free of pointers, unions, bools and padding. Send a region as its remote(). If "
                "this is a completion token, the call lacks its argument: pass \"\" for none");
}

/// `begin_field` leaves room for a length, and gives what `end_field` needs to fill it in.
std::size_t begin_field(output& out);
void end_field(output& out, std::size_t begun);

template <class Field>
void put_field(const Field& value, output& out) {
  refuse_view<Field>();
  if constexpr (fixed_size<Field>) {
    codec<Field>::encode(value, out);
  } else {
    const std::size_t begun = begin_field(out);
    codec<Field>::encode(value, out);
    end_field(out, begun);
  }
}

template <class Range>
void put_elements(const Range& all, output& out) {
  using element = typename element_of<Range>::type;
  if constexpr (std::ranges::contiguous_range<Range> && copied_whole<element>) {
    out.append(for_the_cpu(std::as_bytes(std::span(all))));
  } else {
    for (const auto& next : all) put_field<element>(next, out);
  }
}

/// Its members throw errc::invalid_encoding, as it does if fields nest so deep that the stack is at risk.
class field_reader {
 public:
  explicit field_reader(std::span<const std::byte> bytes);
  field_reader(const field_reader&) = delete;
  field_reader& operator=(const field_reader&) = delete;
  ~field_reader();

  [[nodiscard]] bool at_end() const noexcept { return rest_.empty(); }
  void require_end() const;

  template <class Field>
  Field next() {
    refuse_view<Field>();
    return codec<Field>::decode(take(fixed_size<Field> ? encoded_size<Field> : take_length()));
  }

  /// As `next`, and for a C array too.
  template <class Field>
  void read(Field& value) {
    if constexpr (!std::is_array_v<Field>) {
      value = next<Field>();
    } else if constexpr (fixed_size<Field>) {
      const std::byte* from = take(encoded_size<Field>).data();
      detail::load(value, from);
    } else {
      field_reader inner(take(take_length()));
      for (auto& element : value) inner.read(element);
      inner.require_end();
    }
  }

  template <class Variant, std::size_t... Index>
  void read_choice(Variant& value, std::index_sequence<Index...> /*choices*/) {
    const std::size_t chosen = next<std::uint8_t>();
    if (chosen >= sizeof...(Index)) throw_invalid_value("its variant's index", static_cast<std::int64_t>(chosen));
    ((Index == chosen
          ? static_cast<void>(value.template emplace<Index>(next<std::variant_alternative_t<Index, Variant>>()))
          : void()),
     ...);
  }

 private:
  std::span<const std::byte> take(std::size_t count);
  std::size_t take_length();

  std::span<const std::byte> rest_;
};

template <class T>
concept fixed_vector = container<T> && std::ranges::contiguous_range<T> && fixed_size<typename T::value_type> &&
                       requires(T all) { all.reserve(1), all.resize(1), all.assign(all.begin(), all.end()); };

template <fixed_vector T>
void load_elements(T& all, std::span<const std::byte> bytes) {
  using element = typename T::value_type;
  constexpr std::size_t size = encoded_size<element>;
  if (bytes.size() % size != 0) throw_wrong_size(bytes.size(), "a multiple of", size);
  // A result is aligned, but an argument or a field may not be. A stage that stays in the cache then costs less than
  // clearing the elements first.
  constexpr std::size_t staged = 2048 / size;
  if constexpr (copied_whole<element> && staged != 0) {
    if (reinterpret_cast<std::uintptr_t>(bytes.data()) % alignof(element) == 0) {
      const auto* const first = reinterpret_cast<const element*>(bytes.data());
      return all.assign(first, first + (bytes.size() / size));
    }
    all.reserve(bytes.size() / size);
    alignas(element) std::array<std::byte, staged * size> stage;
    for (std::size_t step = 0; !bytes.empty(); bytes = bytes.subspan(step)) {
      step = std::min(bytes.size(), stage.size());
      const auto* const first = static_cast<const element*>(std::memmove(stage.data(), bytes.data(), step));
      all.insert(all.end(), first, first + (step / size));
    }
  } else {
    all.resize(bytes.size() / size);
    const std::byte* from = bytes.data();
    for (element& next : all) detail::load(next, from);
  }
}

}  // namespace detail

// The primary template, so that no specialisation of a user's is ambiguous with it.
template <class T>
struct codec : detail::built_in_codec<T> {
  static void encode(const T& value, output& out) {
    if constexpr (detail::fixed_size<T>) {
      std::byte* to = detail::unfilled(out, detail::encoded_size<T>).data();
      detail::store(value, to);
    } else if constexpr (detail::is_optional<T>) {
      if (value) detail::put_field(*value, out);
    } else if constexpr (detail::is_variant<T>) {
      static_assert(std::variant_size_v<T> <= 256, "a variant's index travels as one byte");
      detail::put_field(static_cast<std::uint8_t>(value.index()), out);
      std::visit([&out](const auto& chosen) { detail::put_field(chosen, out); }, value);
    } else if constexpr (detail::container<T> || detail::array_like<T>) {
      detail::put_elements(value, out);
    } else if constexpr (detail::tuple_like<T> || detail::plain_struct<T>) {
      detail::with_fields(value, [&](const auto&... field) { (detail::put_field(field, out), ...); });
    } else {
      detail::refuse_type<T>();
    }
  }

  static std::decay_t<T> decode(std::span<const std::byte> bytes) {
    static_assert(!std::is_array_v<T>, "a C array cannot be returned: use std::array");
    T value{};
    if constexpr (detail::fixed_size<T>) {
      constexpr std::size_t size = detail::encoded_size<T>;
      if (bytes.size() != size) detail::throw_wrong_size(bytes.size(), "exactly", size);
      const std::byte* from = bytes.data();
      detail::load(value, from);
    } else if constexpr (detail::fixed_vector<T>) {
      detail::load_elements(value, bytes);
    } else {
      detail::field_reader in(bytes);
      if constexpr (detail::is_optional<T>) {
        if (!in.at_end()) value = in.next<typename T::value_type>();
      } else if constexpr (detail::is_variant<T>) {
        in.read_choice(value, std::make_index_sequence<std::variant_size_v<T>>());
      } else if constexpr (detail::container<T>) {
        while (!in.at_end()) value.insert(value.end(), in.next<typename detail::element_of<T>::type>());
      } else if constexpr (detail::array_like<T>) {
        for (auto& element : value) in.read(element);
      } else if constexpr (detail::tuple_like<T> || detail::plain_struct<T>) {
        detail::fill_fields(value, [&in](auto& field) { in.read(field); });
      } else {
        detail::refuse_type<T>();
      }
      in.require_end();
    }
    return value;
  }
};

template <class T, std::size_t Extent>
struct codec<std::span<T, Extent>> : detail::built_in_codec<std::span<T, Extent>> {
  static void encode(std::span<T, Extent> values, output& out) { detail::put_elements(values, out); }
  static std::span<const std::byte> decode(std::span<const std::byte> bytes)
    requires std::same_as<std::span<T, Extent>, std::span<const std::byte>>
  {
    return bytes;
  }
};

}  // namespace cofab::rpc
