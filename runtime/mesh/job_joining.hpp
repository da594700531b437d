// The steps of `mesh::from_launcher`. Those that block may run on any thread, so a caller whose loop is already running
// can keep it going meanwhile.
//
// Each rank gives the others its address. Rank 0's is `SECRET@ADDRESS`, where the secret is empty if the user has one.
#pragma once

#include <functional>

#include <cofab/mesh.hpp>

#include "link/address.hpp"
#include "mesh/launcher.hpp"

namespace cofab::detail {

/// Every step throws cofab::error.
class job_joining {
 public:
  struct preparation {
    launcher::job ranks;
    std::vector<socket_address> host;  // Empty if none was named.
  };

  /// Blocks to ask the launcher and the name service.
  static preparation prepare(const std::string& host);

  /// Listens for the other ranks.
  job_joining(const runtime& on, const preparation& prepared);

  /// A function that blocks until every rank has called its own, and gives what `finish` takes. It refers to nothing of
  /// this object's.
  [[nodiscard]] std::function<std::vector<std::string>()> exchange() const;

  [[nodiscard]] mesh finish(std::vector<std::string> words) const;

 private:
  runtime runtime_;
  launcher::job ranks_;
  std::string secret_;  // Unless the user gave one, each rank makes one to listen with, and all then take rank 0's.
  listener listener_;
};

}  // namespace cofab::detail
