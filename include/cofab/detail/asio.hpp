// The parts of Asio that cofab's headers use, and the check that the program's Asio is the library's.
#pragma once

#include <utility>  // Asio 1.22 uses std::exchange without including it.

#include <asio/any_io_executor.hpp>
#include <asio/associated_allocator.hpp>
#include <asio/associated_cancellation_slot.hpp>
#include <asio/associated_executor.hpp>
#include <asio/associator.hpp>
#include <asio/async_result.hpp>
#include <asio/awaitable.hpp>
#include <asio/buffer.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/dispatch.hpp>
#include <asio/error.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/version.hpp>

#include <cofab/detail/build_config.hpp>

// Asio's backend and version change the layout of its classes, so a mixture would corrupt memory.
#if COFAB_IO_URING && !defined(ASIO_HAS_IO_URING_AS_DEFAULT)
#error "cofab was built on Asio's io_uring backend and this file is not: compile with $(pkg-config --cflags cofab)"
#elif !COFAB_IO_URING && defined(ASIO_HAS_IO_URING)
#error \
    "cofab was built on Asio's epoll backend and this file enables io_uring: compile with $(pkg-config --cflags cofab)"
#endif
#if ASIO_VERSION != COFAB_ASIO_VERSION
#error "cofab was built with another version of Asio than this file found: compile with $(pkg-config --cflags cofab)"
#endif
