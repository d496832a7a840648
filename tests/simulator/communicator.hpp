#pragma once

#include <nccl.h>

#include <cstdlib>
#include <list>
#include <map>
#include <set>

#include "simulator/mailbox.hpp"
#include "simulator/memory.hpp"
#include "simulator/streams.hpp"

namespace meshard::sim {

/// A communicator's operation as one rank sees it: a message to, and one from, each of its peers.
struct Meeting {
  /// By peer: what the two do together. They must say the same.
  std::map<int, std::string> terms;
  std::function<std::string(int peer)> data_for = [](int /*peer*/) { return ""; };
  std::function<void(std::map<int, std::string>& data_from)> finish = [](auto& /*data*/) {};

  /// Whether its kernel keeps waiting for the peers after ncclCommAbort.
  bool ignores_abort = false;

  bool is_garbled = false;  ///< By a mismatch: it ends, but leaves its output as it was.
  std::set<int> sent{};
  std::map<int, std::string> received{};
};

struct Registration {
  Region* region;
  const std::byte* begin;
  std::size_t bytes;
  int number;  ///< Among the communicator's registrations.
  bool is_window;
};

struct Communicator {
  /// Terms that all ranks share, this one included.
  [[nodiscard]] Meeting with_all(const std::string& terms) const;

  /// Takes the meeting as far as it goes, and says whether it is over.
  bool attend(Meeting& meeting);

  /// Reports a call that may not be made now.
  void check_ready(std::string_view call) const;

  /// The communicator is in progress until `step` says that it is done. With `claims_success`, the
  /// call returns ncclSuccess even so.
  ncclResult_t start(std::function<bool()> step, bool claims_success = false);
  ncclResult_t poll();

  /// Starts to put a meeting on a stream.
  ncclResult_t launch(const std::string& name, cudaStream_t handle,
                      const std::vector<Footprint>& footprints, const Meeting& meeting);

  [[nodiscard]] const Registration* registration_of(const void* buffer) const;

  /// How NCCL would see a buffer: registered or not, and if asked, where in which window.
  [[nodiscard]] std::string describe(const void* buffer, bool with_place,
                                     cudaStream_t stream) const;

  /// Takes the memory that a communicator has from its start.
  void open(int most_ctas);

  /// The first collective of a kind, and the first transfer to or from a peer, block the host and
  /// take memory.
  void connect_collective(const std::string& name);
  void connect_peer(int peer, bool sends);

  void close();
  void drop_registrations();

  std::string id;
  int rank = 0;
  int size = 0;
  int gpu = 0;
  std::unique_ptr<Mailbox> mailbox{};  ///< Null once it is destroyed or aborted.
  ncclResult_t error = ncclSuccess;
  std::function<bool()> in_progress{};
  bool blocking = false;
  bool started = false;
  bool finalized = false;
  bool is_stuck = false;
  bool is_revoked = false;
  bool is_in_a_call = false;                                ///< A blocking one.
  std::shared_ptr<char> graphs = std::make_shared<char>();  ///< Those that use it share this.
  WorkPtr last{};
  WorkPtr last_ignoring_abort{};
  std::uint64_t sums = 0;
  int registrations_made = 0;
  std::list<Registration> registrations{};
  std::set<std::string> routes{};
  std::size_t channels = 0;
  std::size_t bytes_held = 0;
  bool has_rings = false;

  void enqueue_meeting(const std::string& name, Stream& stream,
                       const std::vector<Footprint>& footprints, const Meeting& meeting);
  void charge(std::size_t bytes);
  void connect_rings();
  bool connect(const std::string& route);
};

inline int simulated_nccl() {
  if (state().machine.nccl != 0) return state().machine.nccl;
  const char* chosen = std::getenv("TEST_SIMULATED_NCCL");
  return chosen != nullptr ? std::stoi(chosen) : NCCL_VERSION_CODE;
}

/// The communicator of which this thread's last call has left state behind.
inline const Communicator*& unfinished_call() {
  thread_local const Communicator* communicator = nullptr;
  return communicator;
}

/// They stay for ever, so that a use after the end is found.
inline std::list<Communicator>& communicators() { return immortal<std::list<Communicator>>(); }

inline Communicator& communicator_of(ncclComm_t handle) {
  return *reinterpret_cast<Communicator*>(handle);
}

/// Runs the body of an NCCL call, unless an error is injected.
template <class Body>
ncclResult_t nccl_call(std::string_view name, const Body& body) {
  const Locked locked;
  const int status = injected(name);
  return status != 0 ? static_cast<ncclResult_t>(status) : body();
}

}  // namespace meshard::sim
