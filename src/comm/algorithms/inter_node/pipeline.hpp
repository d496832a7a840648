#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "comm/algorithms/inter_node/direct_buffers.hpp"
#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/inter_node/network_plan.hpp"
#include "comm/algorithms/inter_node/node_shares.hpp"
#include "comm/algorithms/inter_node/tree_sum.hpp"
#include "comm/algorithms/intra_node/intra_node_collectives.hpp"

namespace meshard::detail {

/// The long collectives across nodes in which data is added, or has many receivers. Each node owns
/// a share of the data (see NodeShares). A step covers one piece of every share. Such a piece is a
/// row, and lies in the node's window, which all its members share. A step passes through:
///
///   fill     The members add up their inputs in the rows, or copy their data there.
///   inward   Each row goes to the node that owns it.
///   combine  The owner's members add the nodes' sums, a part each.
///   outward  The owner's row goes to the nodes that need it.
///   drain    The members copy their outputs from the rows.
///
/// A call skips the stages that it does not need. Several steps are in different stages at once, so
/// the network moves data while the node computes, and one round on the node separates the stages
/// of all of them. The members of a node take turns with the messages, so each sends to about
/// nodes / members others.
///
/// Where MPI can use the call's own buffer, a row lies there, and is neither filled nor drained.
/// Using it needs the HostBackend's lock.
class Pipeline {
 public:
  /// `on_node` is null for a member that is alone on its node.
  Pipeline(IntraNodeCollectives* on_node, const Members& members, const GroupChannel& channel,
           const NetworkPlan& plan, TreeSum& sum, StorePolicy stores);

  /// Local, before the members agree on the call. Returns the buffers that need no staging.
  DirectAccess prepare(const Call& call, bool into_node_copy);

  /// After the agreement. `window` has NetworkPlan::window_bytes.
  Coroutine run(DirectAccess direct, std::span<std::byte> window);

  void abandon(const BufferKeeper& keeper);

 private:
  /// How many steps after sending a step's messages the pipeline waits for them, at most.
  static constexpr std::size_t kLag = 2;

  // Where the data comes from, and who gets the result. An all_gather is {owners, all}, and a
  // reduce is {sum, root}.
  enum class Source : std::uint8_t { sum, root, owners };
  enum class Sink : std::uint8_t { owners, root, all };

  /// By how many steps each stage runs behind `fill`.
  struct Lags {
    std::size_t messages = 0;  ///< From a send to its wait.
    std::size_t outward = 0;
    std::size_t drain = 0;
  };

  /// What stays the same for all steps of a call.
  struct Flow {
    const Call* call = nullptr;
    Source source = Source::owners;
    Sink sink = Sink::all;
    int root_node = kNobody;
    bool goes_inward = false;
    bool goes_outward = false;
    DType wide = DType::u8;    ///< The widest dtype in a row.
    DType result = DType::u8;  ///< Of a row on its way outward, and at the drain.
    bool into_node_copy = false;
    /// Whether the node's inputs are staged and added in one round, and not in a chain.
    bool stages_terms = false;
    std::size_t row = 0;  ///< In elements, as is `message`.
    std::size_t message = 0;
    std::size_t steps = 0;
    Lags lags{};
    DirectAccess direct{};
    std::byte* window = nullptr;
  };

  // pipeline.cpp: the schedule, and the messages.
  static Source source_of(const Call& call);
  static Sink sink_of(const Call& call);
  [[nodiscard]] Lags lags_for(std::size_t steps) const;
  void cut_into_steps(std::size_t row_bytes, std::size_t longest_message);
  void cut_for_direct_moves();
  [[nodiscard]] bool is_due(std::size_t iteration, std::size_t lag) const;
  void work_on_rows(std::size_t iteration);
  void start_messages(std::size_t iteration);
  Coroutine leave_window();
  void send_inward(std::size_t step);
  void send_outward(std::size_t step);
  void send_row(MessageBatch& batch, ConstView row, int to, Traffic kind, std::size_t step) const;
  void receive_row(MessageBatch& batch, View row, int from, Traffic kind) const;
  void let_messages_advance();

  // pipeline_rows.cpp: where rows lie, and the work on them.
  [[nodiscard]] std::size_t pitch() const;
  [[nodiscard]] std::size_t slot_bytes() const;
  [[nodiscard]] std::size_t rows_bytes() const;
  [[nodiscard]] std::size_t count_of(std::size_t step, int node) const;
  [[nodiscard]] View in_window(std::size_t step, std::size_t area, int node, std::size_t count,
                               DType dtype) const;
  [[nodiscard]] View outgoing_sums(std::size_t step, int node) const;
  [[nodiscard]] bool receives_sums_in_output(int from) const;
  [[nodiscard]] View incoming_sums(std::size_t step, int from) const;
  [[nodiscard]] ConstView sums_to_send(std::size_t step, int node) const;
  [[nodiscard]] bool lies_in_input(int node) const;
  [[nodiscard]] View results(std::size_t step, int node) const;
  [[nodiscard]] ConstView results_to_read(std::size_t step, int node) const;
  [[nodiscard]] bool combines_into_output() const;
  void fill_with_data(std::size_t step);
  Coroutine fill_with_sums(std::size_t step);
  Coroutine add_staged_terms();
  void combine(std::size_t step);
  void drain(std::size_t step, bool rows_in_input);

  IntraNodeCollectives* on_node_;
  const Members& members_;
  const NetworkPlan& plan_;
  TreeSum& sum_;
  StorePolicy stores_;
  int node_;
  int nodes_;
  std::size_t local_size_;
  NodeShares shares_;
  Flow flow_;
  // By step, modulo kLag.
  std::deque<MessageBatch> inward_;
  std::deque<MessageBatch> outward_;
  std::vector<const void*> terms_;  ///< By index on this node.
};

}  // namespace meshard::detail
