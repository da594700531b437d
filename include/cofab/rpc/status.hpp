// How a call ends.
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>

#include <cofab/error.hpp>

namespace cofab::detail {
struct internals;
}

namespace cofab::rpc {
namespace detail {

/// What there is to a failure besides its code.
struct failure {
  enum class origin : std::uint8_t { runtime, exception, status };

  std::string text;
  std::error_code cause{};  // Of a handler's exception.
  origin from = origin::runtime;
};

template <class T>
concept status_number =
    std::integral<T> || (std::is_enum_v<T> && !std::is_error_code_enum_v<T> && !std::same_as<T, std::errc>);

}  // namespace detail

/// The category of a status whose code is a plain number or enum, or is of a category that the caller does not know.
const std::error_category& status_category() noexcept;

/// Lets codes of this category, known by its name, come from handlers in other processes. It must outlive all calls.
void register_category(const std::error_category& category);

/// Thrown by a handler, and caught by its caller with the same code. Whatever else a handler throws reaches its caller
/// as a status too, but its text goes to the server's log, and the caller's has only a reference to that line.
class status : public error {
 public:
  /// A code of your own category needs rpc::register_category at the caller.
  status(std::error_code code, const std::string& text);
  /// With a standard code.
  status(std::errc code, const std::string& text) : status(std::make_error_code(code), text) {}
  /// With a plain number or enum, which the caller tests with `is`.
  template <detail::status_number Number>
  status(Number code, const std::string& text)
      : status(std::error_code(static_cast<int>(code), status_category()), text) {}

  /// The code exactly as it was thrown. It differs from `code()` if that was a std::system_error and not a status.
  [[nodiscard]] std::error_code cause() const noexcept { return core_->cause; }
  /// Whether it was thrown with this plain number or enum. That works for 0 too, whose `code()` is errc::call_failed.
  template <detail::status_number Number>
  [[nodiscard]] bool is(Number number) const noexcept {
    return cause() == std::error_code(static_cast<int>(number), status_category());
  }
  /// The text as it was thrown, if that was a status. In the caller's `what()` it is quoted and escaped.
  [[nodiscard]] const std::string& text() const noexcept { return core_->text; }

 private:
  friend struct cofab::detail::internals;
  status(std::error_code code, const std::string& what, std::shared_ptr<const detail::failure> whole)
      : error(code, what), core_(std::move(whole)) {}

  std::shared_ptr<const detail::failure> core_;
};

/// Success, or what a call would have thrown.
class outcome {
 public:
  /// Success.
  outcome() = default;

  /// Whether the call succeeded.
  explicit operator bool() const noexcept { return !code_; }
  /// Empty for success.
  [[nodiscard]] std::error_code code() const noexcept { return code_; }
  /// As `status::cause()`; empty unless the handler threw.
  [[nodiscard]] std::error_code cause() const noexcept { return core_ ? core_->cause : std::error_code(); }
  /// As `status::is`.
  template <detail::status_number Number>
  [[nodiscard]] bool is(Number number) const noexcept {
    return cause() == std::error_code(static_cast<int>(number), status_category());
  }
  /// As `status::text()`.
  [[nodiscard]] std::string text() const { return core_ ? core_->text : std::string(); }
  /// What `what()` would give.
  [[nodiscard]] std::string message() const;
  /// Null for success.
  [[nodiscard]] std::exception_ptr exception() const { return code_ ? make_exception() : nullptr; }

 private:
  friend struct cofab::detail::internals;
  outcome(std::error_code code, std::shared_ptr<const detail::failure> rest) noexcept
      : code_(code), core_(std::move(rest)) {}
  [[nodiscard]] std::exception_ptr make_exception() const;

  std::error_code code_;
  std::shared_ptr<const detail::failure> core_;
};

/// An outcome, and the value of a call that succeeded.
template <class T>
class result : public outcome {
 public:
  result() = default;
  /// The value counts only if `how` is success.
  result(outcome how, T value) : outcome(std::move(how)), value_(std::move(value)) {}

  ///@{

  /// Gives the value, or throws the failure.
  [[nodiscard]] T& value() & {
    if (code()) std::rethrow_exception(exception());
    return value_;
  }
  [[nodiscard]] const T& value() const& { return const_cast<result&>(*this).value(); }
  [[nodiscard]] T value() && { return std::move(value()); }
  [[nodiscard]] T& operator*() & { return value(); }
  [[nodiscard]] const T& operator*() const& { return value(); }
  [[nodiscard]] T operator*() && { return std::move(value()); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }
  ///@}

 private:
  T value_{};
};

/// The outcome of a call that returns nothing.
template <>
class result<void> : public outcome {
 public:
  result() = default;
  /// It adds nothing to `how`.
  explicit result(outcome how) noexcept : outcome(std::move(how)) {}
};

}  // namespace cofab::rpc
