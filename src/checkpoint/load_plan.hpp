#pragma once

#include <deque>

#include "checkpoint/inventory.hpp"
#include "checkpoint/mappings/mapped_tensor.hpp"
#include "checkpoint/rows.hpp"
#include "checkpoint/source.hpp"

namespace meshard::detail {

/// By section: each name that `rename` gives, with the name in the source.
using StoredNames = std::map<std::string, std::map<std::string, std::string>>;

inline bool takes_part(const LoadOptions& options, const std::string& name) {
  return !options.filter || options.filter(name);
}

/// It does not apply `filter`, which must not see the names that a mapping reads.
StoredNames rename_stored(const Source& source, const LoadOptions& options);

/// Gives the array of a .npy file the name of the only tensor that takes part, if there is just
/// one.
void name_nameless(const Source& source, const Inventory& inventory, const LoadOptions& options,
                   const MappingRules& rules, StoredNames& names);

/// What a load will do on this rank. Making it is local, and writes nothing.
/// It refers to the source and the inventory.
class LoadPlan {
 public:
  LoadPlan(const Source& source, StoredNames names, const Inventory& inventory, MappedState mapped,
           const LoadOptions& options, const Group& group);
  LoadPlan(const LoadPlan&) = delete;
  LoadPlan& operator=(const LoadPlan&) = delete;
  ~LoadPlan() = default;

  /// Collective, once the ranks have agreed on the description. Adds this rank's shares of rows to
  /// `tensors`, where they can be verified, but have no memory until resize_row_arrays.
  void plan_rows(const Group& group);
  void resize_row_arrays(Environment& environment);
  [[nodiscard]] bool has_rows() const { return !rows_.empty(); }

  /// Throws if the report lists any name.
  void check_complete() const;

  /// After `aside` is read. Refuses a tied tensor whose stored copies differ.
  void check_twins() const;
  void hand_over_extras() const;

  Reading aside;                          ///< Into the plan's own memory: extra state, and twins.
  Reading tensors;                        ///< Into the state.
  std::vector<std::string> absent;        ///< The names that StateEntry::zero_if_absent applies to.
  std::vector<const StateEntry*> zeroed;  ///< This rank's entries among them, and its padding.
  LoadReport report;
  std::string description;

 private:
  struct Match {
    std::string name;
    const StoredTensor* stored;
  };

  struct Extra {
    const ExtraState* functions;
    std::vector<std::int64_t> rank_sizes;  ///< Empty unless the bytes are all ranks'.
    Bytes bytes;
  };

  struct Twins {
    std::string complaint;
    std::array<Bytes, 2> values;
  };

  /// What the source holds under the item's names. No later item can claim the same.
  std::vector<Match> claim(const Item& item);

  void add_item(const Item& item, const Inventory::Own* own, const LoadOptions& options,
                const Group& group);
  void add_unmatched(const Item& item, const std::string& stored_name, const Inventory::Own* own);
  /// Reads the first match into the entries. `tie` says why the other matches must equal it.
  void add_tensor(std::span<const Match> matches, std::span<const StateEntry> entries,
                  std::string_view tie = "the state ties them");
  void add_rows(const Item& item, const Match& match, const Inventory::Own* own);
  void add_twins(const Match& first, const Match& second, std::span<const StateEntry> entries,
                 std::string_view tie);
  void add_extra(const Match& match, const Inventory::Own* own, const Group& group);

  // In load_plan_mapped.cpp. `matches` has a list for each of the stored tensors.
  void add_mapped(const MappedTensor& tensor, const Inventory& inventory,
                  const LoadOptions& options);
  void check_mapped(const MappedTensor& tensor, const Item& item,
                    std::span<const std::vector<Match>> matches) const;

  const Source& source_;
  StoredNames unclaimed_;
  std::vector<std::string> lacking_;  ///< `report.missing`, with the names that the files lack.
  std::deque<StateEntry> paddings_;
  std::deque<StoredTensor> as_bytes_;
  std::deque<Extra> extras_;
  std::deque<Twins> twins_;
  std::vector<StoredRows> rows_;
  /// This rank's among them, by their index in `tensors.targets`.
  std::map<std::size_t, const StoredRows*> row_targets_;
};

/// `name` is the stored tensor's.
void check_castable_from(const std::string& name, const StoredTensor& stored, DType dtype);

/// Gives extra state that is not all ranks' to whichever setter the owner has.
void hand_over(const ExtraState& extra, const Bytes& bytes, int rank);

/// Throws if the report lists any name.
void check_complete(const LoadReport& report, const std::string& source);

}  // namespace meshard::detail
