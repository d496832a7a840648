#pragma once

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

#include "core/fail.hpp"

namespace meshard::detail {

/// A named thread that takes none of the application's signals.
template <class Body>
std::thread start_quiet_thread(
    const char* name, Body body,
    std::string_view remedy = "MESHARD_PROGRESS=caller runs without it") {
  // A new thread inherits the mask.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread;
  try {
    thread = std::thread(std::move(body));
  } catch (const std::system_error& error) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    fail(ErrorCode::out_of_memory, "cannot start the thread \"{}\": {}; {}", name, error.what(),
         remedy);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace meshard::detail
