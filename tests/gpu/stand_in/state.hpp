// A stand-in for libcuda.so.1 with two GPUs. It returns what the driver's manual says of a wrong call, and ends the
// process where the manual says that behaviour is undefined.
#pragma once

#include <mutex>
#include <vector>

#include "controls.hpp"
#include "cuda/api.hpp"

namespace stand_in {

using namespace cofab::detail::cuda;

constexpr int gpu_count = 2;

constexpr result invalid_value = 1;
constexpr result not_initialised = 3;
constexpr result invalid_device = 101;
constexpr result invalid_context = 201;
constexpr result invalid_handle = 400;
constexpr result not_found = 500;
constexpr result illegal_address = 700;
constexpr result not_supported = 801;
constexpr result capture_unsupported = 900;
constexpr result capture_invalidated = 901;

struct gpu_context {
  int gpu;
};

controls& control();
[[noreturn]] void undefined(const char* what);

/// What a call needs before it may do anything. Each includes those before it.
enum class needs : std::uint8_t { initialisation, health, context };
result check(needs level);
/// The same for a call that is unsafe while a graph is being captured, which it then breaks.
result check_unsafe(needs level);
result check_capture();
[[nodiscard]] bool is_relaxed();

gpu_context* current_context();

/// Where the stand-in keeps the bytes behind an address of any kind; null if a GPU's are not all mapped.
std::byte* bytes_at(address start, std::size_t size);
[[nodiscard]] bool is_pageable(address start, std::size_t size);

/// Blocks until every stream has done what it holds.
void synchronise_all();

}  // namespace stand_in
