#include "cli/perf/control.hpp"

#include <stdexcept>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace cofab::cli::perf {
namespace {

using json = nlohmann::ordered_json;

constexpr int version = 1;
constexpr std::size_t longest_text = std::size_t{64} * 1024;

std::string to_text(json fields) {
  fields["cofab_perf"] = version;
  return fields.dump(-1, ' ', true, json::error_handler_t::replace);
}

template <class Reader>
auto from_text(std::string_view text, Reader read) {
  if (text.size() > longest_text) throw std::invalid_argument("the peer is not cofab perf: its message is too long");
  try {
    const json fields = json::parse(text);
    if (const int theirs = fields.at("cofab_perf"); theirs != version) {
      throw std::invalid_argument(
          fmt::format("cofab perf's protocol {} met its protocol {}: run the same release at "
                      "both ends",
                      version, theirs));
    }
    return read(fields);
  } catch (const json::exception& failure) {
    throw std::invalid_argument(fmt::format("the peer is not cofab perf: {:?}", std::string_view(failure.what())));
  }
}

std::uint64_t count_at(const json& fields, const char* name) {
  const json& value = fields.at(name);
  if (!value.is_number_unsigned()) throw std::invalid_argument(fmt::format("the {} is not a whole number", name));
  return value;
}

}  // namespace

std::string encode(const plan& wanted) {
  return to_text({{"test", wanted.test},
                  {"size", wanted.size},
                  {"depth", wanted.depth},
                  {"batch", wanted.batch},
                  {"try", wanted.use_try},
                  {"verify", wanted.verify},
                  {"awaiter", wanted.use_awaiter},
                  {"gpu", wanted.gpu.value_or(-1)}});
}

std::string encode(const reply& answer) {
  json fields{{"refusal", answer.refusal},
              {"region", answer.region},
              {"corrupt", answer.seen.corrupt},
              {"cpu_seconds", answer.cpu_seconds}};
  if (answer.seen.delivered) fields["delivered"] = *answer.seen.delivered;
  return to_text(std::move(fields));
}

plan decode_plan(std::string_view text) {
  return from_text(text, [](const json& fields) {
    plan wanted{.test = fields.at("test"),
                .size = count_at(fields, "size"),
                .depth = count_at(fields, "depth"),
                .batch = count_at(fields, "batch"),
                .use_try = fields.at("try"),
                .verify = fields.at("verify"),
                .use_awaiter = fields.value("awaiter", false)};
    if (const int gpu = fields.value("gpu", -1); gpu >= 0) wanted.gpu = gpu;
    check(wanted);
    return wanted;
  });
}

reply decode_reply(std::string_view text) {
  return from_text(text, [](const json& fields) {
    reply answer;
    fields.at("refusal").get_to(answer.refusal);
    fields.at("region").get_to(answer.region);
    fields.at("cpu_seconds").get_to(answer.cpu_seconds);
    answer.seen.corrupt = count_at(fields, "corrupt");
    if (fields.contains("delivered")) answer.seen.delivered = count_at(fields, "delivered");
    return answer;
  });
}

}  // namespace cofab::cli::perf
