#include <cofab/rpc/codec.hpp>

#include <algorithm>

#include "protocol/bytes.hpp"
#include "support/log.hpp"

namespace cofab::rpc {

void output::grow(std::size_t count) {
  constexpr std::size_t least = 256;
  if (count > std::size_t{PTRDIFF_MAX} - size_) throw std::bad_alloc();
  output larger;
  larger.capacity_ = std::max({size_ + count, 2 * capacity_, least});
  larger.data_ = static_cast<std::byte*>(detail::allocate_block(larger.capacity_));
  larger.size_ = size_;
  detail::protocol::writer(larger.data_).put_bytes({data_, size_});
  swap(larger);
}

void detail::throw_wrong_size(std::size_t found, const char* relation, std::size_t wanted) {
  raise(errc::invalid_encoding, "there are {} bytes, and the type takes {} {}", found, relation, wanted);
}

}  // namespace cofab::rpc
