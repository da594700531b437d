// What it costs to turn a vector of --size structs without padding into a call's bytes, and back.
//
//   encode, decode  by rpc::codec
//   memcpy          the same bytes, into memory that is already there
#include <cofab/rpc/codec.hpp>

#include "harness.hpp"

namespace cofab::bench {
namespace {

struct sample {
  std::uint64_t id;
  std::uint32_t count;
  float weight;
};
using samples = std::vector<sample>;

/// Keeps the compiler from dropping a copy that nothing reads.
void use(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

std::vector<figures> run(const arguments& given) {
  const samples source(given.sizes.front(), {1, 2, 3});
  const std::span<const std::byte> bytes = std::as_bytes(std::span(source));
  std::vector<std::byte> copy(bytes.size());
  const auto once = [&] {
    if (given.mode == "encode") {
      rpc::output out;
      rpc::codec<samples>::encode(source, out);
      use(&out);
    } else if (given.mode == "decode") {
      use(rpc::codec<samples>::decode(bytes).data());
    } else {
      use(std::memcpy(copy.data(), bytes.data(), bytes.size()));
    }
  };
  return {measure_round(given.duration, bytes.size(), [&](measure::meter& pace) {
    std::uint64_t done = 0;
    for (; pace.admit(); ++done) once();
    return done;
  })};
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "RPC's codec against memcpy", {"encode", "decode", "memcpy"},
                                   cofab::bench::run);
}
