// Reference counting for objects that stay on one thread.
#pragma once

#include <cstddef>
#include <span>
#include <system_error>
#include <utility>

namespace cofab::detail {

class loop;

/// An object that users hold handles to. It decides what losing the last one means.
class counted {
 public:
  explicit counted(loop& owner) noexcept : owner_(owner) {}
  counted(const counted&) = delete;
  counted& operator=(const counted&) = delete;
  virtual ~counted() = default;

  [[nodiscard]] loop& owner() const noexcept { return owner_; }

 private:
  friend class handle;
  virtual void on_last_handle() noexcept = 0;

  loop& owner_;
  std::size_t handles_ = 0;
};

[[noreturn]] void throw_code(std::error_code code);
[[noreturn]] void throw_null_handle(const char* kind);
/// Returns them, or throws errc::bytes_on_gpu.
std::span<const std::byte> for_the_cpu(std::span<const std::byte> bytes);

class handle {
 public:
  handle() = default;
  explicit handle(counted* object) noexcept : object_(object) {
    if (object_) ++object_->handles_;
  }
  handle(const handle& other) noexcept : handle(other.object_) {}
  handle(handle&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  handle& operator=(handle other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~handle() {
    if (object_ && --object_->handles_ == 0) object_->on_last_handle();
  }

  explicit operator bool() const noexcept { return object_ != nullptr; }
  bool operator==(const handle&) const = default;

  template <class T>
  [[nodiscard]] T& as() const noexcept {
    return static_cast<T&>(*object_);
  }

  /// Throws errc::null_handle, naming `kind`.
  [[nodiscard]] counted& checked(const char* kind) const {
    if (!object_) throw_null_handle(kind);
    return *object_;
  }

 private:
  counted* object_ = nullptr;
};

}  // namespace cofab::detail
