#include "capi/requests.hpp"

using namespace meshard;
using namespace meshard::capi;

namespace {

/// A copy, because a callback that runs inside the call may destroy the handle.
Request request_of(const meshard_request* request) { return NEEDED(request)->request; }

/// Memory of the application's, which is released when the request lets go of this.
struct UserMemory {
  UserMemory() = default;
  UserMemory(const UserMemory&) = delete;
  UserMemory& operator=(const UserMemory&) = delete;
  ~UserMemory() {
    if (release != nullptr) release(owner);
  }

  meshard_release_function release = nullptr;
  void* owner = nullptr;
};

}  // namespace

meshard_status meshard_request_test(const meshard_request* request, int* complete) {
  return guarded([&] {
    NEEDED(complete);
    *complete = request == nullptr || request_of(request).test() ? 1 : 0;
  });
}

meshard_status meshard_request_wait(const meshard_request* request) {
  return guarded([&] {
    if (request != nullptr) request_of(request).wait();
  });
}

meshard_status meshard_request_event(const meshard_request* request, meshard_event** event) {
  return guarded([&] {
    hand_out(event, "event", [&] { return meshard_event{request_of(request).event()}; });
  });
}

meshard_status meshard_request_then(const meshard_request* request,
                                    meshard_request_callback callback, void* user) {
  return guarded([&] {
    request_of(request).then([function = NEEDED(callback), user](const Error* error) {
      if (error == nullptr) {
        function(MESHARD_OK, "", user);
      } else {
        function(status_of(*error), error->what(), user);
      }
    });
  });
}

meshard_status meshard_request_keep_buffer(const meshard_request* request,
                                           const meshard_buffer* buffer) {
  return guarded([&] { request_of(request).keep(NEEDED(buffer)->buffer); });
}

meshard_status meshard_request_keep(const meshard_request* request,
                                    meshard_release_function release, void* owner) {
  return guarded([&] {
    NEEDED(release);
    const auto memory = std::make_shared<UserMemory>();
    request_of(request).keep(memory);
    // Set last, so that a failure above cannot release memory that the call still uses.
    memory->release = release;
    memory->owner = owner;
  });
}

meshard_status meshard_request_detach(const meshard_request* request) {
  return guarded([&] { request_of(request).detach(); });
}

meshard_status meshard_request_cancel(const meshard_request* request) {
  return guarded([&] { request_of(request).cancel(); });
}

void meshard_request_destroy(meshard_request* request) { delete request; }
