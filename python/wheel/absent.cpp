// How a function fails when the host lacks it. absent.ld gives these their names.
#include <cerrno>

extern "C" void* absent_null() noexcept {
  errno = ENOSYS;
  return nullptr;
}

extern "C" int absent_error() noexcept {
  errno = ENOSYS;
  return -1;
}

// libfabric looks only at the count.
extern "C" void* absent_list(int* count) noexcept {
  if (count) *count = 0;
  return absent_null();
}
