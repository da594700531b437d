// Which way each GPU's memory would take to each NIC.
#include <fmt/format.h>

#include "cli/any_memory.hpp"
#include "cli/doctor/checks.hpp"
#include "cuda/gpus.hpp"
#include "session/runtime_core.hpp"

namespace cofab::cli::doctor {
namespace {

json try_gpu(report& out, const runtime& fabric, int gpu) {
  constexpr std::size_t trial_size = std::size_t{2} << 20U;
  const region trial = fabric.allocate_on(gpu, trial_size, access::remote_read_write);
  fill_region(trial, 1);
  if (!region_holds(trial, 1))
    throw std::runtime_error(fmt::format("GPU {} gave back other bytes than it was given", gpu));
  json paths = json::array();
  detail::registry& memory = *detail::internals::core(fabric)->memory();
  for (std::uint32_t nic = 0; nic < memory.nics(); ++nic) {
    const detail::domain_traits& about = memory.traits(nic);
    for (const gpu_path& path : memory.gpus().of_nic(nic)) {
      if (path.gpu != gpu) continue;
      paths.push_back({{"nic", about.name}, {"direct", path.direct}, {"reason", path.reason}});
      out.show(fmt::format("GPU {}", gpu),
               fmt::format("{}: {}", about.name, path.direct ? "direct" : "staged, as " + path.reason));
    }
  }
  return {{"gpu", gpu}, {"paths", paths}};
}

}  // namespace

void check_gpus(report& out, const options& given) {
  json& facts = out.section("gpus", "GPUs") = json::array();
  int count = 0;
  try {
    count = detail::cuda::count_gpus();
  } catch (const error& absent) {
    return out.show("none", absent.what());
  }
  asio::io_context io{1};
  const runtime fabric(io, given);
  for (int gpu = 0; gpu < count; ++gpu) {
    try {
      facts.push_back(try_gpu(out, fabric, gpu));
    } catch (const error& failure) {
      out.add(severity::warning, fmt::format("GPU {} could not be tried: {}", gpu, failure.what()),
              "if another program has it to itself, or has filled it, leave it out with CUDA_VISIBLE_DEVICES");
    }
  }
}

}  // namespace cofab::cli::doctor
