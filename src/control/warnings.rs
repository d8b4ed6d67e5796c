//! The warnings that are active.

use super::outputs::OutputBuffer;
use crate::model::{EventKind, Now, Warning};

/// A warning causes one event when it begins and one when it ends.
#[derive(Default)]
pub(super) struct ActiveWarnings(Vec<Warning>);

impl ActiveWarnings {
    /// Replaces the active warnings by `current`.
    pub fn update(
        &mut self,
        now: Now,
        pool: Option<&str>,
        current: Vec<Warning>,
        output: &mut OutputBuffer,
    ) {
        let is_in = |list: &[Warning], warning| list.iter().any(|other| other.same_as(warning));
        for ended in self.0.iter().filter(|warning| !is_in(&current, warning)) {
            output.emit(now, EventKind::WarningOver, pool, ended);
        }
        for begun in current.iter().filter(|warning| !is_in(&self.0, warning)) {
            output.emit(now, EventKind::Warning, pool, begun);
        }
        self.0 = current;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Warning> {
        self.0.iter()
    }
}
