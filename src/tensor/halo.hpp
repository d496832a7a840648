#pragma once

#include "tensor/halo_plan.hpp"

namespace meshard::detail {

/// The state behind a HaloExchange. It has a group of its own, so its runs keep no order with other
/// calls on the host.
class Halo {
 public:
  enum class Way : bool { fill, add };

  /// Collective over the fields' mesh.
  explicit Halo(Fields fields);
  Halo(const Halo&) = delete;
  Halo& operator=(const Halo&) = delete;
  ~Halo();

  // Without a stream, these are done on return.
  void run(Fields fields, Way way, DeviceStream* stream, Caller caller);
  void begin(Fields fields, Way way, DeviceStream* stream, Caller caller);
  void finish(DeviceStream* stream, Caller caller);

  [[nodiscard]] const std::vector<int>& neighbors() const;
  [[nodiscard]] std::size_t bytes_sent() const;

 private:
  struct Shared;
  class Run;

  void connect(Fields fields);
  void check(Fields fields, Way way, const DeviceStream* stream) const;
  void check_stream(const DeviceStream* stream) const;
  template <class Check>
  void check_or_announce(Caller caller, const Check& check) const;
  Run& next_run(Fields fields, Way way, bool receives);
  void run_on_host(const Run& run, DeviceStream* stream, Caller caller);
  DeviceStream& gpu_stream(DeviceStream* given) const;
  void pack_on_gpu(const Run& run, DeviceStream& stream) const;
  void exchange_on_gpu(const Run& run, DeviceStream& stream, Caller caller) const;
  void unpack_on_gpu(const Run& run, DeviceStream& stream, bool blocks) const;

  std::shared_ptr<Environment> environment_;
  Device device_;
  std::vector<HaloPlan::Form> forms_;
  // Null on a rank that is not in the mesh.
  std::shared_ptr<Communicator> group_;
  std::shared_ptr<Shared> shared_;

  std::vector<std::shared_ptr<Run>> runs_;  ///< As many as were ever pending at once.
  std::shared_ptr<DeviceEvent> last_run_;
  bool has_enqueued_ = false;  ///< On the host: whether `last_run_` may still be pending.
  /// On a GPU, the messages of a first half travel here.
  std::shared_ptr<DeviceStream> side_stream_;

  // Between the two halves.
  std::optional<Way> begun_;
  std::vector<DistTensor> begun_fields_;
};

}  // namespace meshard::detail
