#include "core/access.hpp"
#include "core/views.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"
#include "meshard/cast.hpp"

namespace meshard {

void cast(ConstView input, View output, const CastOptions& options) {
  detail::check_view(input, "input of a cast");
  detail::check_view(output, "output of a cast");
  detail::check_castable(input.dtype(), output.dtype());
  if (input.count() != output.count()) {
    detail::refuse("cast: the input holds {} elements, but the output {}", input.count(),
                   output.count());
  }
  if (detail::overlap(input, output) && !detail::identical(input, output)) {
    detail::refuse("cast: the input and the output overlap; give the output its own memory");
  }
  if (const auto& stream = detail::Access::pointer(options.stream)) {
    kernels::cast(*stream, input, output);
  } else {
    kernels::host::cast(input, output);
  }
}

}  // namespace meshard
