# What Doxygen reads in place of a public header. No line is added or removed, so its messages name the right ones.

# Names from `detail` become what they mean to a user.
s/detail::default_token/asio::use_awaitable_t<>/g
s/detail::byte_source/Bytes/g
s/detail::asio_exception \{/std::system_error {/
s/detail::(completion_token|argument_for<Argument>) /class /g
s/detail::or_nothing<Argument>/Argument/
s/detail::owns_its_bytes T/StringOrByteVector T/
s/detail::status_number /IntegerOrEnum /
s/^detail::within_token<std::decay_t<Token>> /auto /
s/(using promise_type =).*/\1 unspecified;/

# Doxygen misreads this, and the parameter's name says the same.
s/^ *requires asio::is_.*::value$//

# What is defined outside the scope that it belongs to is never for users.
/^struct std::/s/.*/;/
/^(struct|class) (detail|COFAB_ASIO_NAMESPACE|task<T>)::/,/^};/s/.*/;/
/^inline .* detail::.*}$/s/.*//
/^std::span<std::byte> detail::.*}$/s/.*//
/^(std::span<std::byte>|output) detail::/,/^}/s/.*//
/^ *friend .*;$/s/.*/;/

# Every handle has these, so the headers do not comment on them.
s|^  using executor_type|/** The type of `get_executor()`. */&|
s|^  \[\[nodiscard\]\] executor_type get_executor|/** The executor on whose thread this object is used. */&|
s|^  explicit operator bool.*\{ return [^!]|/** False if it is null: made by default, or moved from. */&|
/^  outcome\(\)/!s|^  \w+\(\) = default;|/** Makes an empty one. */&|
/^  \w+(& operator=)?\(const \w+&\) = delete;/s|^|/** It cannot be copied. */|
s|^  \w+& operator=\(|/** Makes this the same as the other. */&|
s|^  ~\w+\(|/** Destroys it. */&|
s|^  \w+\(const \w+&\) = default|/** Makes another handle to the same object. */&|
s|^  \w+\(\w+&& other\)|/** Leaves `other` empty. */&|

# An error code in a comment becomes a link, so one that does not exist is an error.
/\/\/\//s/([ (])errc::(\w+)/\1\\ref cofab::errc::\2 "errc::\2"/g
