#include <cofab/detail/handle.hpp>
#include <cofab/remote_region.hpp>

#include "protocol/bytes.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {

void detail::check_slice(std::size_t offset, std::size_t size, std::size_t available) {
  if (offset <= available && size <= available - offset) return;
  raise(errc::out_of_range,
        "a slice of {} bytes at offset {} is out of range for a region of {} bytes: keep offset + size within it", size,
        offset, available);
}

remote_region remote_region::slice(std::size_t offset, std::size_t size) const {
  if (!descriptor_) detail::throw_null_handle("remote_region");
  detail::check_slice(offset, size, size_);
  return detail::internals::remote(descriptor_, offset_ + offset, size);
}

std::vector<std::byte> remote_region::encode() const {
  if (!descriptor_) detail::throw_null_handle("remote_region");
  return detail::protocol::encode_descriptor(*descriptor_, offset_, size_);
}

remote_region remote_region::decode(std::span<const std::byte> bytes) {
  try {
    auto slice = detail::protocol::decode_descriptor(bytes);
    return detail::internals::remote(std::make_shared<detail::protocol::descriptor>(std::move(slice.whole)),
                                     slice.offset, slice.size);
  } catch (const detail::protocol::violation& cause) {
    detail::raise(errc::invalid_descriptor,
                  "these {} bytes are not a remote_region descriptor ({}): pass exactly what encode() returned",
                  bytes.size(), cause.what());
  }
}

}  // namespace cofab
