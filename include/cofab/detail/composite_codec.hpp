// The codec of structs, tuples, optionals and containers. A field is its bytes if it has a fixed size, and otherwise a
// length of 4 bytes and what its own codec writes. <cofab/rpc/codec.hpp> includes this, at its end.
#pragma once

#include <cofab/rpc/codec.hpp>

namespace cofab::rpc {
namespace detail {

template <class T>
concept container = requires(T all, typename T::value_type one) { all.insert(all.end(), std::move(one)); };

template <class T>
concept fixed_size = std::derived_from<codec<T>, copying_codec<T>>;

/// A map's elements have a constant key, which could not be decoded into.
template <class T>
struct element_of : std::type_identity<typename T::value_type> {};
template <class T>
  requires requires { typename T::mapped_type; }
struct element_of<T> : std::type_identity<std::pair<typename T::key_type, typename T::mapped_type>> {};

/// `begin_field` leaves room for a length, and gives what `end_field` needs to fill it in.
std::size_t begin_field(output& out);
void end_field(output& out, std::size_t begun);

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
    return codec<Field>::decode(take(fixed_size<Field> ? sizeof(Field) : take_length()));
  }

 private:
  std::span<const std::byte> take(std::size_t count);
  std::size_t take_length();

  std::span<const std::byte> rest_;
};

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

}  // namespace detail

// The primary template, so that no specialisation of a user's is ambiguous with it.
template <class T>
struct codec : detail::structural_codec<T> {
  static_assert(detail::is_optional<T> || detail::container<T> || detail::tuple_like<T> || std::is_aggregate_v<T>,
                "rpc::codec is not specialised for this type. Send a region as its remote(). If this is a completion "
                "token, the call lacks its "
                "argument: pass \"\" for none");

  static void encode(const T& value, output& out) {
    if constexpr (detail::is_optional<T>) {
      if (value) detail::put_field(*value, out);
    } else if constexpr (detail::container<T>) {
      for (const auto& element : value) detail::put_field<typename detail::element_of<T>::type>(element, out);
    } else {
      std::apply([&out](const auto&... field) { (detail::put_field(field, out), ...); }, detail::tie_fields(value));
    }
  }

  static T decode(std::span<const std::byte> bytes) {
    detail::field_reader in(bytes);
    T value{};
    if constexpr (detail::is_optional<T>) {
      if (!in.at_end()) value = in.next<typename T::value_type>();
    } else if constexpr (detail::container<T>) {
      while (!in.at_end()) value.insert(value.end(), in.next<typename detail::element_of<T>::type>());
    } else {
      std::apply([&in]<class... Field>(Field&... field) { (static_cast<void>(field = in.next<Field>()), ...); },
                 detail::tie_fields(value));
    }
    in.require_end();
    return value;
  }
};

}  // namespace cofab::rpc
