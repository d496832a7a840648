#pragma once

#include <memory>

#include "meshard/meshard.h"
#include "support/errors.hpp"
#include "support/ranks.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, MESHARD_OK) << meshard_last_error()

namespace meshard::test {

inline testing::AssertionResult gives(meshard_status status, meshard_status expected,
                                      std::initializer_list<std::string> parts) {
  if (status == expected) return mentions(meshard_last_error(), parts);
  return testing::AssertionFailure() << meshard_status_name(status) << ": " << meshard_last_error();
}

inline testing::AssertionResult is_refusal(meshard_status status,
                                           std::initializer_list<std::string> parts) {
  return gives(status, MESHARD_ERROR_INVALID_ARGUMENT, parts);
}

using Floats = std::vector<float>;

inline meshard_view on_host(const Floats& values) {
  return meshard_host_view(values.data(), values.size(), MESHARD_F32);
}

inline Floats floats_in(meshard_view view) {
  Floats values(view.count);
  EXPECT_OK(meshard_cast(view, on_host(values), nullptr));
  return values;
}

/// A context on the tested device, with a mesh of one axis, "x".
class WithCContext : public testing::Test {
 protected:
  WithCContext() {
    meshard_context_options options = MESHARD_CONTEXT_OPTIONS_INIT;
    options.device = on_tested_device().device == Device::cuda ? MESHARD_CUDA : MESHARD_HOST;
    options.timeout = 60;
    const meshard_axis axis = {"x", MESHARD_REST};
    EXPECT_OK(meshard_context_create(MPI_COMM_WORLD, &options, &context));
    EXPECT_OK(meshard_mesh_create(context, &axis, 1, nullptr, &mesh));
    world = meshard_context_world(context);
  }

  // The context goes first, since handles may be destroyed in any order.
  ~WithCContext() override {
    EXPECT_OK(meshard_context_close(context));
    meshard_context_destroy(context);
    meshard_mesh_destroy(mesh);
    for (const std::function<void()>& destroy : cleanup_) destroy();
  }

  template <class Handle>
  Handle* kept(Handle* handle, void (*destroy)(Handle*)) {
    cleanup_.emplace_back([=] { destroy(handle); });
    return handle;
  }

  /// A copy on the context's device.
  meshard_view put(const Floats& values) {
    meshard_buffer* buffer = nullptr;
    meshard_view view = meshard_no_view();
    EXPECT_OK(meshard_context_allocate(context, values.size(), MESHARD_F32, &buffer));
    EXPECT_OK(meshard_buffer_view(kept(buffer, meshard_buffer_destroy), &view));
    EXPECT_OK(meshard_cast(on_host(values), view, nullptr));
    return view;
  }

  meshard_view zeros(std::size_t count) { return put(Floats(count)); }

  meshard_tensor* matrix(const char* split, const meshard_tensor_options* options = nullptr) {
    meshard_tensor* tensor = nullptr;
    EXPECT_OK(meshard_tensor_create(mesh, kShape.data(), 2, MESHARD_F32, split, options, &tensor));
    return kept(tensor, meshard_tensor_destroy);
  }

  static Floats whole_of(const meshard_tensor* tensor) {
    Floats whole(kShape[0] * kShape[1]);
    EXPECT_OK(meshard_tensor_all_gather(tensor, on_host(whole)));
    return whole;
  }

  static constexpr std::array<std::int64_t, 2> kShape = {5, 3};
  meshard_context* context = nullptr;
  meshard_mesh* mesh = nullptr;
  const meshard_group* world = nullptr;
  int rank = world_rank();
  int size = world_size();

 private:
  std::vector<std::function<void()>> cleanup_;
};

inline Floats sequence(std::size_t count, int first = 0, int step = 1) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(std::exchange(first, first + step));
  return values;
}

inline Floats repeated(std::size_t count, int value) { return sequence(count, value, 0); }

}  // namespace meshard::test
