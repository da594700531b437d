// Libraries that are loaded when they are first needed, and never unloaded.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace cofab::detail {

/// Everything here throws errc::provider_unavailable.
class shared_library {
 public:
  /// A function that a copy calls in place of the one that it imports.
  struct replacement {
    template <class Function>
    replacement(std::string_view of, Function* with) noexcept : name(of), address(reinterpret_cast<void*>(with)) {}

    std::string_view name;
    void* address;
  };

  /// Looks for it as the dynamic linker does, and then in any `directory`. Signal handlers are left as they were.
  shared_library(const std::string& name, const std::string& directory);

  /// Loads its file again, as a library with state of its own that no other code can find.
  [[nodiscard]] shared_library copy(std::span<const replacement> replacements) const;

  [[nodiscard]] const char* path() const noexcept;

  /// Null if neither it nor what it depends on has the function.
  template <class Function>
  [[nodiscard]] Function* find_optional(const char* name) const noexcept {
    return reinterpret_cast<Function*>(address_of(name));
  }
  template <class Function>
  [[nodiscard]] Function* find(const char* name) const {
    if (!address_of(name)) refuse_missing(name);
    return find_optional<Function>(name);
  }

 private:
  explicit shared_library(void* loaded) noexcept : handle_(loaded) {}
  [[nodiscard]] void* address_of(const char* name) const noexcept;
  [[noreturn]] void refuse_missing(const char* name) const;

  void* handle_;
};

/// Keeps the plug-in that cofab is linked into from being unloaded.
void stay_loaded() noexcept;

}  // namespace cofab::detail
