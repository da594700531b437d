#include <cofab/hosts.hpp>

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "link/address.hpp"
#include "mesh/wire.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace cofab {
namespace {

using detail::trimmed;
using detail::mesh_wire::max_members;

constexpr std::size_t longest_text = std::size_t{1} << 20U;
constexpr std::size_t longest_quote = 80;
// MPICH's host files write slots as host:N, so a number this small could be either.
constexpr unsigned lowest_port = 1024;
constexpr unsigned highest_port = 65'535;
constexpr auto none = std::string_view::npos;

/// Removes and returns what comes before the first of `separators`, and removes that too.
std::string_view take_until(std::string_view& text, std::string_view separators) {
  const std::string_view taken = text.substr(0, text.find_first_of(separators));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

std::optional<unsigned> number_in(std::string_view text) {
  unsigned value = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), value);
  return problem == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

bool is_address(int family, std::string_view text) {
  in6_addr ignored{};
  return ::inet_pton(family, std::string(text.substr(0, text.find('%'))).c_str(), &ignored) == 1;
}

/// Leaves an IPv6 zone alone: interface names are case-sensitive.
std::string lower_case(std::string_view text) {
  std::string lowered(text);
  std::transform(lowered.begin(), std::ranges::find(lowered, '%'), lowered.begin(),
                 [](char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; });
  return lowered;
}

/// So that two spellings of an address are one host. socket_address::text would spell a zone as this machine does.
std::string canonical_ipv6(std::string_view text) {
  const std::string_view zone = text.substr(std::min(text.find('%'), text.size()));
  in6_addr address{};
  if (::inet_pton(AF_INET6, std::string(text.substr(0, text.size() - zone.size())).c_str(), &address) != 1)
    return lower_case(text);
  std::array<char, INET6_ADDRSTRLEN> spelt{};
  return fmt::format("{}{}", ::inet_ntop(AF_INET6, &address, spelt.data(), spelt.size()), zone);
}

class host_reader {
 public:
  host_reader(std::string source, std::uint16_t default_port)
      : source_(std::move(source)), default_port_(default_port) {}

  std::vector<std::string> read(std::string_view text) && {
    if (default_port_ == 0) detail::raise(errc::invalid_argument, "the default port of a list of hosts cannot be 0");
    if (text.size() > longest_text) {
      detail::raise(errc::invalid_host_file, "{} is longer than the limit of {} bytes", source_, longest_text);
    }
    while (!text.empty()) {
      ++line_;
      std::string_view line = text.substr(0, text.find_first_of("\r\n"));
      text.remove_prefix(line.size());
      text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
      line = line.substr(0, line.find('#'));
      while (!line.empty()) {
        entry_ = trimmed(take_until(line, ","));
        if (!entry_.empty()) read_entry();
      }
    }
    if (addresses_.empty()) detail::raise(errc::invalid_host_file, "{} names no host: write one a line", source_);
    return std::move(addresses_);
  }

 private:
  struct place {
    std::string host;
    std::optional<unsigned> port;
  };

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> cause, Args&&... args) const {
    detail::raise(errc::invalid_host_file, "{}, line {}: {:?} {}", source_, line_, entry_.substr(0, longest_quote),
                  fmt::format(cause, std::forward<Args>(args)...));
  }

  void read_entry() {
    if (entry_.find(';') != none) refuse("has a semicolon: put a comma between hosts, or # before a comment");
    if (entry_.find_first_of("\"'") != none) refuse("has a quotation mark: write hosts without them");
    std::string_view rest = entry_;
    const place where = read_place(take_until(rest, " \t"));
    const unsigned slots = read_slots(rest);
    if (slots > max_members - addresses_.size()) refuse("makes more than the limit of {} ranks", max_members);

    // As in a scheduler's node file, a host that comes again without a port is one more rank there.
    unsigned& next_port = next_ports_.try_emplace(where.host, default_port_).first->second;
    next_port = where.port.value_or(next_port);
    for (unsigned slot = 0; slot < slots; ++slot, ++next_port) {
      if (next_port > highest_port) refuse("needs ports above {}: start from a lower one", highest_port);
      std::string address = fmt::format("{}:{}", where.host, next_port);
      if (const auto [first, fresh] = lines_.emplace(address, line_); !fresh) {
        refuse("gives a rank {}, as line {} does: give each its own port", address, first->second);
      }
      addresses_.push_back(std::move(address));
    }
  }

  [[nodiscard]] place read_place(std::string_view word) const {
    if (const std::size_t at = word.find('@'); at != none) word.remove_prefix(at + 1);  // A launcher's login name.
    if (word.find('=') != none) refuse("has no host before its setting");
    if (word.find('[') != none && !word.starts_with('[')) {
      refuse("is a range of hosts: list them one a line, as `scontrol show hostnames` does");
    }
    const std::size_t colon = word.rfind(':');
    if (!word.starts_with('[') && colon != word.find(':')) {
      if (!is_address(AF_INET6, word) || (is_address(AF_INET6, word.substr(0, colon)) && could_be_port(word, colon))) {
        refuse("is ambiguous: write host:port, or an IPv6 address as [address] or [address]:port");
      }
      return {checked_host(fmt::format("[{}]", word)), std::nullopt};
    }
    if (colon == none || word.ends_with(']')) return {checked_host(word), std::nullopt};

    const std::optional<unsigned> port = number_in(word.substr(colon + 1));
    if (!port || *port == 0 || *port > highest_port) {
      refuse("has a port that is not a number from {} to {}", lowest_port, highest_port);
    }
    if (*port < lowest_port) {
      refuse("is ambiguous, as {0} could be a port or a count: write slots={0}, or a port from {1} up", *port,
             lowest_port);
    }
    return {checked_host(word.substr(0, colon)), port};
  }

  static bool could_be_port(std::string_view word, std::size_t colon) {
    return number_in(word.substr(colon + 1)).value_or(0) >= lowest_port;
  }

  [[nodiscard]] std::string checked_host(std::string_view host) const {
    detail::host_and_port parts;
    try {
      parts = detail::split_address(fmt::format("{}:1", host));
    } catch (const error&) {
      refuse("does not begin with a host name, an IPv4 address or an [IPv6] address");
    }
    // The resolver would read 010.0.0.1 as octal, 10.1 as 10.0.0.1, and 0x7f.1 as 127.0.0.1.
    const bool is_ipv6 = host.starts_with('[');
    const auto numeric = detail::numeric_address(parts);
    if (!is_ipv6 && (numeric || host.find_first_not_of("0123456789.") == none) && !is_address(AF_INET, host)) {
      refuse("is not an IPv4 address: write four numbers up to 255, without leading zeros");
    }
    if (host.front() == '-' || host.front() == '.') refuse("does not begin with a host name");
    if (numeric && numeric->is_wildcard()) {
      refuse("is a wildcard, which the other ranks cannot dial: write the host's own address");
    }
    return is_ipv6 ? fmt::format("[{}]", canonical_ipv6(parts.host)) : lower_case(host);
  }

  [[nodiscard]] unsigned read_slots(std::string_view rest) const {
    std::optional<unsigned> slots;
    std::optional<unsigned> most;
    while (!(rest = trimmed(rest)).empty()) {
      const std::string_view word = rest.substr(0, rest.find_first_of(" \t="));
      rest = trimmed(rest.substr(word.size()));
      if (!rest.starts_with('=')) {
        if (number_in(word)) refuse("is ambiguous: write host:{0} for a port, or slots={0} for a count", word);
        refuse("has more than one host: put a comma or a line end between them, or # before a comment");
      }
      const std::string name = lower_case(word);
      const bool is_most = name == "max_slots" || name == "max-slots";
      if (!is_most && name != "slots") refuse("has a setting other than slots= and max_slots=");
      std::optional<unsigned>& setting = is_most ? most : slots;
      if (setting) refuse("sets {} twice", name);
      rest = trimmed(rest.substr(1));
      setting = number_in(take_until(rest, " \t"));
      if (setting.value_or(0) == 0) refuse("needs a whole number from 1 up after {}=", name);
    }
    if (slots && most && *slots > *most) refuse("has more slots than max_slots");
    return slots.value_or(most.value_or(1));
  }

  std::string source_;
  std::uint16_t default_port_;
  std::size_t line_ = 0;
  std::string_view entry_;
  std::vector<std::string> addresses_;
  std::map<std::string, std::size_t> lines_;
  std::map<std::string, unsigned> next_ports_;
};

}  // namespace

std::vector<std::string> parse_hosts(std::string_view text, std::uint16_t default_port) {
  return host_reader("the list of hosts", default_port).read(detail::without_byte_order_mark(text));
}

std::vector<std::string> read_host_file(const std::string& path, std::uint16_t default_port) {
  std::string text;
  try {
    text = detail::read_text_file(path, longest_text);
  } catch (const std::system_error& failure) {
    throw error(errc::invalid_host_file, failure.what());
  }
  return host_reader(fmt::format("{:?}", path), default_port).read(text);
}

}  // namespace cofab
