//! Which nodes of a cluster are running.
//!
//! A node counts only what its own connections deliver and ack, and the management API adds up the
//! running ones. So totals from before and after a node comes or goes cannot be compared.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::Instant;

/// How often they are looked up while all of them run.
const USUALLY: Duration = Duration::from_secs(5);
/// Each refusal is a line in the broker's log.
const AFTER_REFUSAL: Duration = Duration::from_mins(10);

/// Shared by both APIs. Either can tell it.
#[derive(Clone, Default)]
pub(super) struct Nodes(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    running: BTreeSet<String>,
    /// How many there are with those that are down.
    all: usize,
    seen: Option<Instant>,
    refused: Option<Instant>,
    changes: u32,
}

impl Nodes {
    pub fn saw(&self, running: BTreeSet<String>, all: Option<usize>) {
        let mut known = self.known();
        known.changes += u32::from(!known.running.is_empty() && known.running != running);
        known.all = all.unwrap_or(known.all.max(running.len()));
        (known.running, known.seen) = (running, Some(Instant::now()));
    }

    /// `None` if they have not been seen within that time.
    pub fn running(&self, within: Duration) -> Option<BTreeSet<String>> {
        let known = self.known();
        known.seen.filter(|seen| seen.elapsed() < within).map(|_| known.running.clone())
    }

    /// Has them looked up again at the next chance.
    pub fn doubt(&self) {
        self.known().seen = None;
    }

    /// Whether the management API should be asked. While one is down, it may return at any time.
    pub fn are_due(&self) -> bool {
        let known = self.known();
        let is_over = |since: Option<Instant>, wait| since.is_none_or(|it| it.elapsed() >= wait);
        is_over(known.refused, AFTER_REFUSAL)
            && (known.one_is_down() || is_over(known.seen, USUALLY))
    }

    pub fn one_is_down(&self) -> bool {
        self.known().one_is_down()
    }

    pub fn refused(&self) {
        self.known().refused = Some(Instant::now());
    }

    /// A look has failed, so one that was down may have returned unseen.
    pub fn missed(&self) {
        let mut known = self.known();
        known.changes += u32::from(known.one_is_down());
    }

    /// Call it before totals are read, and what it returns after. That gives their `epoch`, which
    /// for totals that were read during a change is like none before or after.
    pub fn epoch(&self) -> impl FnOnce() -> u32 {
        let before = self.known().changes;
        move || before + self.known().changes
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().expect("no holder of the lock panics")
    }
}

impl Known {
    fn one_is_down(&self) -> bool {
        self.running.len() < self.all
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn totals_share_an_epoch_only_while_the_same_nodes_are_known_to_run() {
        let nodes = Nodes::default();
        let during = |event: &dyn Fn()| {
            let epoch = nodes.epoch();
            event();
            epoch()
        };
        let see = |names: &str| nodes.saw(names.split(' ').map(String::from).collect(), Some(3));

        assert_eq!([during(&|| see("a b c")), during(&|| nodes.missed())], [0, 0]);
        assert!(!nodes.are_due());
        let lost = [during(&|| see("a b")), during(&|| see("a b")), during(&|| nodes.missed())];
        assert!(nodes.are_due());
        let back = [during(&|| see("a b c")), during(&|| ())];
        assert!(lost.iter().chain(&back).chain(&[0]).all_unique());
    }
}
