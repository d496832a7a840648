// The transposes of a 3-D FFT. A complex field lies on a 2-D mesh in pencils: whole along one
// dimension, which is the one to transform next, and cut along the other two.
//
//   mpirun -np 6 meshard-transpose [cuda]

#include <complex>
#include <cstdio>
#include <meshard/meshard.hpp>
#include <stdexcept>

namespace ms = meshard;

namespace {

std::complex<double> wave(ms::Index at) {
  return {static_cast<double>((at[0] * 1000) + at[1]), static_cast<double>(at[2])};
}

void check(const ms::DistTensor& field) {
  std::vector<std::complex<double>> values(field.local().count());
  ms::cast(field.local(), values);
  const auto& [offset, shape] = field.box();
  for (std::int64_t flat = 0; flat < std::ssize(values); ++flat) {
    const std::array at = {offset[0] + (flat / shape[2] / shape[1]),
                           offset[1] + (flat / shape[2] % shape[1]), offset[2] + (flat % shape[2])};
    if (values[flat] != wave(at)) throw std::runtime_error("an element is out of place");
  }
}

void transpose(ms::Context& context) {
  int columns = 1;
  for (int side = 1; side * side <= context.size(); ++side) {
    if (context.size() % side == 0) columns = side;
  }
  const ms::Mesh mesh(context, {{"row", ms::kRest}, {"column", columns}});

  // No size needs to be a multiple of the mesh's.
  const ms::Shape shape = {65, 48, 37};
  const ms::DistTensor along_z(mesh, shape, ms::DType::c128, {{"row"}, {"column"}, {}});
  const ms::DistTensor along_y(mesh, shape, ms::DType::c128, {{"row"}, {}, {"column"}});
  const ms::DistTensor along_x(mesh, shape, ms::DType::c128, {{}, {"row"}, {"column"}});

  // Planned once. Each moves data along one axis of the mesh only.
  const ms::Redistribution z_to_y(along_z, along_y);
  const ms::Redistribution y_to_x(along_y, along_x);
  const ms::Redistribution x_to_z(along_x, along_z);

  along_z.fill(wave);
  for (int step = 0; step < 3; ++step) {
    // A solver would transform along_z.local() here, and each of the others in its turn.
    z_to_y.run(along_z, along_y);
    y_to_x.run(along_y, along_x);
    x_to_z.run(along_x, along_z);
  }
  for (const ms::DistTensor& pencils : {along_z, along_y, along_x}) check(pencils);

  context.world().barrier();
  if (context.rank() > 0) return;
  std::printf(
      "All pencils are right. On a %d x %d mesh, rank 0 sent %zu bytes for y and %zu for x.\n",
      mesh.size("row"), columns, z_to_y.bytes_sent(), y_to_x.bytes_sent());
}

}  // namespace

int main(int argc, char** argv) {
  const bool on_gpus = argc > 1 && std::string_view(argv[1]) == "cuda";
  return ms::run(argc, argv, transpose, {.device = on_gpus ? ms::Device::cuda : ms::Device::host});
}
