#include "meshard/param.hpp"

#include "fsdp/model.hpp"
#include "layout/boxes.hpp"
#include "tensor/fill.hpp"

namespace meshard {

using detail::model_of;

namespace {

template <class Fill>
void fill_piece(detail::Model& model, const Param& param, const Fill& fill) {
  detail::Model::Built& parts = model.between_passes("a parameter's fill");
  parts.shards.compute.refuse_capture("a parameter's fill");
  parts.gatherer.expire();
  // A fill writes from another stream than the model's.
  parts.shards.compute.synchronize();
  std::size_t done = 0;
  for (const Box& box : param.shard_boxes()) {
    const std::vector strides = detail::strides_of(box.shape);
    const auto count = static_cast<std::size_t>(element_count(box.shape));
    detail::fill_patch({parts.shards.everyone.environment(), param.shape(), box, strides,
                        param.shard().slice(done, count), count},
                       fill);
    done += count;
  }
}

}  // namespace

const std::string& Param::name() const { return model_of(model_).spec().params()[index_].name; }
const Shape& Param::shape() const { return model_of(model_).spec().params()[index_].shape; }
const Layout& Param::layout() const { return model_of(model_).spec().params()[index_].layout; }
const Box& Param::box() const { return model_of(model_).spec().params()[index_].box; }
const ResolvedPrecision& Param::precision() const {
  return model_of(model_).spec().params()[index_].policy;
}
bool Param::trainable() const { return model_of(model_).spec().params()[index_].trainable; }

void Param::set_trainable(bool trainable) const {
  model_of(model_).set_trainable({{index_, trainable}});
}

View Param::shard() const {
  detail::Model::Built& parts = model_of(model_).built("Param::shard");
  parts.gatherer.wait_for_uploads();
  return parts.shards.value(index_);
}

View Param::shard_grad() const {
  return model_of(model_).between_steps("Param::shard_grad").shards.grad(index_);
}

void Param::zero_grad() const { model_of(model_).zero_grad(index_); }

std::int64_t Param::shard_offset() const {
  return static_cast<std::int64_t>(
      model_of(model_).built("Param::shard_offset").shards.piece(index_).part_offset);
}

std::vector<Box> Param::shard_boxes() const {
  const auto count =
      static_cast<std::int64_t>(model_of(model_).built("Param::shard").shards.piece(index_).count);
  std::vector<Box> boxes = detail::boxes_of_range(box().shape, {shard_offset(), count});
  for (Box& each : boxes) {
    for (std::size_t dim = 0; dim < each.offset.size(); ++dim)
      each.offset[dim] += box().offset[dim];
  }
  return boxes;
}

const DistTensor& Param::gathered() const {
  static_cast<void>(model_of(model_).value(index_));
  return model_->tensor(index_, /*of_grad=*/false);
}

void Param::fill_rows(const detail::RowFiller& filler) const {
  detail::check_filler(filler, precision().stored);
  fill_piece(*model_, *this, filler);
}

void Param::fill_uniform(Seed seed, double low, double high) const {
  fill_piece(model_of(model_), *this,
             detail::uniform_fill(precision().stored, seed.value, low, high));
}

void Param::fill_normal(Seed seed, double mean, double deviation) const {
  fill_piece(model_of(model_), *this,
             detail::normal_fill(precision().stored, seed.value, mean, deviation));
}

}  // namespace meshard
