#include "support/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <vector>

#include "support/log.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {
namespace {

/// Debian's libfabric brings the InfiniPath library with it, whose handlers turn a crash or a SIGTERM into exit status
/// 1 and leave a file behind. Only those are undone, since another thread may install its own meanwhile.
class signals_kept {
 public:
  signals_kept() noexcept {
    for (int signal = 1; signal < NSIG; ++signal) ::sigaction(signal, nullptr, &before_[signal]);
  }
  signals_kept(const signals_kept&) = delete;
  signals_kept& operator=(const signals_kept&) = delete;
  ~signals_kept() {
    for (int signal = 1; signal < NSIG; ++signal) {
      struct sigaction now{};
      Dl_info origin{};
      if (::sigaction(signal, nullptr, &now) != 0 || now.sa_sigaction == before_[signal].sa_sigaction) continue;
      if (::dladdr(reinterpret_cast<void*>(now.sa_sigaction), &origin) == 0) continue;
      const std::string_view file = origin.dli_fname;
      if (file.find("infinipath") != file.npos || file.find("libpsm") != file.npos)
        ::sigaction(signal, &before_[signal], nullptr);
    }
  }

 private:
  std::array<struct sigaction, NSIG> before_{};
};

const char* last_failure() noexcept { return ::dlerror(); }  // NOLINT(concurrency-mt-unsafe): glibc's is per thread

/// A library's file, which the dynamic linker has already found to be sound.
class library_image {
 public:
  explicit library_image(const char* path) {
    std::error_code failure;
    const std::uintmax_t size = std::filesystem::file_size(path, failure);
    bytes_.resize(failure ? 0 : size);
    if (bytes_.size() < sizeof(ElfW(Ehdr)) || !std::ifstream(path).read(bytes_.data(), std::ssize(bytes_)))
      raise(errc::provider_unavailable, "{} cannot be read", path);
  }

  // Without a name nothing else is bound to it, and DT_SYMBOLIC binds its own calls to itself.
  void make_private() {
    for (ElfW(Dyn) & entry : contents<ElfW(Dyn)>(section(SHT_DYNAMIC))) {
      if (entry.d_tag == DT_SONAME) entry.d_tag = DT_SYMBOLIC;
    }
  }

  // An import becomes a definition, at an absolute address.
  void replace(std::span<const shared_library::replacement> replacements) {
    const ElfW(Shdr)& symbols = section(SHT_DYNSYM);
    const std::span<char> names = contents<char>(sections()[symbols.sh_link]);
    for (ElfW(Sym) & symbol : contents<ElfW(Sym)>(symbols)) {
      const auto found = std::ranges::find(replacements, &names[symbol.st_name], &shared_library::replacement::name);
      if (symbol.st_shndx != SHN_UNDEF || found == replacements.end()) continue;
      symbol.st_shndx = SHN_ABS;
      symbol.st_other = STV_HIDDEN;
      symbol.st_value = reinterpret_cast<ElfW(Addr)>(found->address);
    }
  }

  [[nodiscard]] unique_fd as_file() const {
    rlimit largest{};  // Going past this limit is a signal, and not only an error.
    if (::getrlimit(RLIMIT_FSIZE, &largest) == 0 && largest.rlim_cur < bytes_.size())
      raise(errc::provider_unavailable, "it is larger than the limit on files (ulimit -f)");
    unique_fd file(::memfd_create("cofab-library", MFD_CLOEXEC));
    if (!file || ::write(file.get(), bytes_.data(), bytes_.size()) != std::ssize(bytes_))
      raise(errc::provider_unavailable, "no file in memory can be made ({})", std::generic_category().message(errno));
    return file;
  }

 private:
  template <class T>
  std::span<T> at(std::size_t offset, std::size_t size) {
    if (offset > bytes_.size() || size > bytes_.size() - offset) raise(errc::provider_unavailable, "it is cut short");
    return {reinterpret_cast<T*>(bytes_.data() + offset), size / sizeof(T)};
  }

  template <class T>
  std::span<T> contents(const ElfW(Shdr) & of) {
    return at<T>(of.sh_offset, of.sh_size);
  }

  std::span<ElfW(Shdr)> sections() {
    const ElfW(Ehdr)& header = at<ElfW(Ehdr)>(0, sizeof header).front();
    return at<ElfW(Shdr)>(header.e_shoff, header.e_shnum * sizeof(ElfW(Shdr)));
  }

  const ElfW(Shdr) & section(ElfW(Word) type) {
    const auto found = std::ranges::find(sections(), type, &ElfW(Shdr)::sh_type);
    if (found == sections().end()) raise(errc::provider_unavailable, "its section headers have been stripped");
    return *found;
  }

  std::vector<char> bytes_;
};

}  // namespace

shared_library::shared_library(const std::string& name, const std::string& directory) {
  const signals_kept unchanged;
  handle_ = ::dlopen(name.c_str(), RTLD_NOW | RTLD_NODELETE);
  if (handle_) return;
  const std::string cause = last_failure();
  if (!directory.empty()) handle_ = ::dlopen((directory + '/' + name).c_str(), RTLD_NOW | RTLD_NODELETE);
  if (handle_) return;
  raise(errc::provider_unavailable, "{} cannot be loaded ({}): install it, or add its directory to LD_LIBRARY_PATH",
        name, cause);
}

shared_library shared_library::copy(std::span<const replacement> replacements) const {
  library_image image(path());
  image.make_private();
  image.replace(replacements);
  unique_fd file = image.as_file();
  // By the process's number, so that a debugger finds it too.
  std::error_code no_proc;
  const std::filesystem::path name =
      std::filesystem::canonical("/proc/self", no_proc) / "fd" / std::to_string(file.get());
  if (no_proc) raise(errc::provider_unavailable, "/proc is not mounted");
  void* const loaded = ::dlopen(name.c_str(), RTLD_NOW | RTLD_NODELETE);
  if (!loaded) raise(errc::provider_unavailable, "{}", last_failure());
  file.leak();  // The dynamic linker would take the next file with this number for the same library.
  stay_loaded();
  return shared_library(loaded);
}

void* shared_library::address_of(const char* name) const noexcept { return ::dlsym(handle_, name); }

void shared_library::refuse_missing(const char* name) const {
  raise(errc::provider_unavailable, "{} has no function {}: install a newer version", path(), name);
}

const char* shared_library::path() const noexcept {
  link_map* entry = nullptr;
  ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&entry));
  return entry->l_name;
}

void stay_loaded() noexcept {
  Dl_info own{};
  if (::dladdr(reinterpret_cast<void*>(&last_failure), &own) != 0)
    ::dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace cofab::detail
