//! How an instance's settings relate to those that a setup last ran with.

use crate::workers::{Fingerprint, Identity};

/// Why the settings may be those of the setup, from the strongest reason to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kinship {
    /// The same file or flags, on the same broker. The file may be reached through a link that has
    /// moved, and its pools may have changed.
    Unchanged,
    /// The same project on the same broker, so the two share the leader lock.
    SameProject,
    /// The same queues on the same broker, from another folder or with flags in another order.
    Moved,
    /// The same file or flags, with another address for the broker. It is the same setup unless
    /// the setup is running on another broker.
    Readdressed,
    /// Some of the same queues on the same broker. It is the same setup unless the setup is running.
    Overlapping,
    /// Flags with the same image and command on the same broker, for other queues. It is the same
    /// setup unless the setup is running.
    OtherQueues,
}

/// Returns `None` if the settings are another setup's. Settings for another vhost always are.
///
/// `old_file_is_gone` says that the setup's settings file is known to have been removed.
pub fn kinship(new: &Fingerprint, setup: &Identity, old_file_is_gone: bool) -> Option<Kinship> {
    let old = &setup.fingerprint;
    let both_derived = new.name_is_derived && old.name_is_derived;
    let has_name = new.name == setup.project;
    if !new.has_same_vhost_name(old) || !(has_name || both_derived) {
        return None;
    }
    let both_by_flags = new.is_by_flags() && old.is_by_flags();
    let same_source = new.has_same_file(old) || (both_by_flags && new.name == old.name);
    let shares_queue = new.shares_a_queue(old);
    let same_program = new.has_same_program(old);

    if !new.has_same_broker(old) {
        let is_readdressed = same_source || (shares_queue && (same_program || old_file_is_gone));
        return is_readdressed.then_some(Kinship::Readdressed);
    }
    let are_unrelated_folders =
        both_derived && !shares_queue && !new.shares_a_service(old) && !old_file_is_gone;
    if same_source {
        Some(Kinship::Unchanged)
    } else if has_name && !are_unrelated_folders && !(both_by_flags && both_derived) {
        Some(Kinship::SameProject)
    } else if new.has_same_queues(old) {
        Some(Kinship::Moved)
    } else if shares_queue {
        Some(Kinship::Overlapping)
    } else {
        same_program.then_some(Kinship::OtherQueues)
    }
}
