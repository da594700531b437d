#pragma once

#include <string>
#include <system_error>

namespace cofab::cli::doctor {

inline constexpr const char* memlock_remedy =
    "raise the memlock limit: `ulimit -l unlimited` if the hard limit allows it; otherwise put `* - memlock unlimited` "
    "in /etc/security/limits.conf and log in again, or use LimitMEMLOCK=infinity under systemd, or `--ulimit "
    "memlock=-1` under Docker";

inline constexpr const char* files_remedy =
    "raise the limit on open files: `ulimit -n 65536` if the hard limit allows it; otherwise put `* - nofile 65536` in "
    "/etc/security/limits.conf and log in again, or use LimitNOFILE=65536 under systemd, or `--ulimit nofile=65536` "
    "under Docker";

/// What a user of the doctor does about an error.
std::string remedy_for(std::error_code code);

}  // namespace cofab::cli::doctor
