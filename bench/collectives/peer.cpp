#include "peer.hpp"

namespace meshard::bench {
namespace {

DType dtype_for(const Peer& peer, const Options& options) {
  const DType from = options.dtype;
  const DType to = options.out_dtype;
  if (!reduces(options.collective)) return size_of(from) < size_of(to) ? from : to;
  return from == to && peer.adds_sixteen_bits() ? from : detail::accumulator_of(from, to);
}

bool casts_into_the_output(const Job& job) {
  return job.collective == Collective::all_gather || job.collective == Collective::all_gather_v ||
         job.collective == Collective::broadcast;
}

}  // namespace

PeerBuffer::PeerBuffer(const Context& context, Peer& peer, std::size_t count, DType dtype,
                       bool symmetric)
    : memory_(context.gpu() && symmetric ? context.world().allocate(count, dtype)
                                         : context.allocate(count, dtype)),
      registration_(symmetric && count > 0 ? peer.register_buffer(memory_) : nullptr) {}

PeerJob::PeerJob(const Context& context, Peer& peer, const Job& job)
    : peer_(peer),
      job_(job),
      dtype_(dtype_for(peer, job.options)),
      input_(context, peer, job.options.dtype != dtype_ ? job.input_count : 0, dtype_,
             job.is_symmetric()),
      output_(context, peer, job.options.out_dtype != dtype_ ? job.output_count : 0, dtype_,
              job.is_symmetric()) {}

void PeerJob::run(ConstView input, View output) const {
  const View result = output.dtype() == dtype_ ? output : output_.view();
  const bool widens_a_broadcast =
      job_.collective == Collective::broadcast && !detail::overlap(input, result);
  if (input.dtype() != dtype_ || widens_a_broadcast) {
    const View converted =
        casts_into_the_output(job_) ? result.slice(job_.own_start(), input.count()) : input_.view();
    peer_.convert(input, converted, 1);
    input = converted;
  }
  peer_.run(job_, input, result);
  const bool divides = reduces(job_.collective) && job_.options.op == Op::avg;
  if (divides || result.data() != output.data()) {
    peer_.convert(result, output, divides ? job_.size : 1);
  }
}

}  // namespace meshard::bench
