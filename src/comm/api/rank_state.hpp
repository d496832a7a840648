#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/algorithms/gpu/gpu_context.hpp"
#include "comm/api/call_ledger.hpp"
#include "comm/api/environment.hpp"
#include "comm/api/gpu_requests.hpp"
#include "device/host/host_device.hpp"

namespace meshard::detail {

/// The part of a context that is local to this rank: its settings, devices and diagnostics.
/// ContextState fills it in on one thread, and ends it. In between, any thread may use it.
class RankState final : public Environment {
 public:
  /// `owner` is the ContextState that holds this object.
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }
  [[nodiscard]] std::shared_ptr<RankState> share() { return {owner_.lock(), this}; }

  /// Throws for a bad setting, and keeps the defaults then.
  void read_settings(const ContextOptions& options);
  /// Called twice: first with only this rank's number, and again when the ranks have found their
  /// nodes.
  void set_topology(Topology topology, bool is_complete);
  void set_gpu(std::unique_ptr<GpuContext> gpu);

  [[nodiscard]] const ContextOptions& settings() const override { return settings_; }
  [[nodiscard]] const Topology& topology() const override { return topology_; }
  [[nodiscard]] const Log& log() const override { return log_; }
  Trace& trace() override { return watchdog_.trace(); }
  using Environment::device;
  AnyDevice& device(Device kind) override;
  void drain_gpu() override;
  void check_place(ConstView view, std::string_view role) override;
  void check_running() const override;
  [[nodiscard]] SetupLock lock_setup() override;
  void park_progress_thread() override { engine().park(); }
  Request start_request(Device kind, DeviceStream* after,
                        const std::function<void(DeviceStream&)>& enqueue) override;
  void release_retired() override;

  [[nodiscard]] const RankServices& services() const { return services_; }
  HostDevice& host_device() { return host_; }
  Engine& engine() { return host_.engine(); }
  Watchdog& watchdog() { return watchdog_; }
  CallLedger& ledger() { return ledger_; }
  /// Both are null in a context on the host.
  GpuContext* gpu() { return gpu_.get(); }
  GpuRequests* gpu_requests() { return gpu_requests_.get(); }

  /// An error that has failed a group, or the GPU.
  [[nodiscard]] std::optional<Error> failure() const;

  [[nodiscard]] bool has_ended() const { return has_ended_.load(std::memory_order_relaxed); }
  /// Refuses all further calls, and drops pending work with `cause`. Returns whether the context
  /// was still running. `together` means that all ranks are making this call, and that none has
  /// pending work.
  bool stop(bool together, const Error& cause) noexcept;

 private:
  void retire_unless_safe(std::shared_ptr<void> owner) override;
  /// Whether work is pending after a failure. The peers that it waits for may then never arrive.
  bool waits_may_hang();

  std::weak_ptr<void> owner_;
  ContextOptions settings_;
  Topology topology_;
  Log log_;
  Watchdog watchdog_{topology_, log_};
  CallLedger ledger_{watchdog_};
  HostDevice host_;
  RankServices services_{settings_, topology_, log_, watchdog_, host_.shared_engine()};
  std::unique_ptr<GpuContext> gpu_;
  std::unique_ptr<GpuRequests> gpu_requests_;
  std::recursive_mutex setup_mutex_;
  std::mutex retired_mutex_;
  std::vector<std::shared_ptr<void>> retired_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace meshard::detail
