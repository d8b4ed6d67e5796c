use crate::{
    model::Warning,
    model::{Event, EventKind},
    report::Journal,
};

/// The warnings in force. Each is recorded when it begins and when it ends.
#[derive(Default)]
pub(super) struct Notices(Vec<Warning>);

impl Notices {
    pub fn update(&mut self, journal: &Journal, pool: Option<&str>, warnings: Vec<Warning>) {
        let is_in = |list: &[Warning], warning: &Warning| list.iter().any(|w| w.same_as(warning));
        for warning in self.0.iter().filter(|warning| !is_in(&warnings, warning)) {
            journal.record(Event::new(EventKind::WarningOver, pool, warning));
        }
        for warning in warnings.iter().filter(|warning| !is_in(&self.0, warning)) {
            journal.record(Event::new(EventKind::Warning, pool, warning));
        }
        self.0 = warnings;
    }

    pub fn all(&self) -> impl Iterator<Item = &Warning> {
        self.0.iter()
    }
}
