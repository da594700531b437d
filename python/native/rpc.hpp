// What the two sides of RPC share.
#pragma once

#include "engine.hpp"

#include <cofab/rpc.hpp>

namespace cofab::python {

using std::chrono::steady_clock;

inline double in_seconds(steady_clock::duration length) { return std::chrono::duration<double>(length).count(); }

inline nb::dict methods_of(std::vector<rpc::method_stats> methods) {
  nb::dict all;
  for (rpc::method_stats& method : methods) {
    nb::dict fields;
    fields["calls"] = method.calls;
    fields["errors"] = method.errors;
    fields["total_latency"] = in_seconds(method.total_latency);
    fields["latency"] = std::vector(method.latency.begin(), method.latency.end());
    all[to_python(std::move(method.name))] = fields;
  }
  return all;
}

}  // namespace cofab::python

template <>
struct cofab::rpc::codec<cofab::python::kept_bytes> {
  using encoded_as = payload;
  static void encode(const python::kept_bytes& value, output& out) { out.append(value.bytes); }
};
