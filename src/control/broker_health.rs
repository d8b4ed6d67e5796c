//! Whether a broker can be reached, and the warnings that concern all of its pools.

use super::{BrokerUpdate, outputs::OutputBuffer, warnings::ActiveWarnings};
use crate::model::{Now, Warning};

#[derive(Default)]
pub(super) struct BrokerHealth {
    lost: bool,
    /// Why the last connection failed, until a poll succeeds again.
    error: Option<String>,
    pub warnings: ActiveWarnings,
}

impl BrokerHealth {
    pub fn update(&mut self, now: Now, update: &BrokerUpdate, output: &mut OutputBuffer) {
        match update {
            BrokerUpdate::Snapshot(_) => self.error = None,
            BrokerUpdate::Failed(error) => self.error = Some(error.clone()),
            BrokerUpdate::Silent => {}
        }
        self.lost = update.snapshot().is_none();
        let warnings = match update.snapshot() {
            Some(snapshot) => snapshot.warnings().collect(),
            None => self.error.iter().cloned().map(Warning::Outage).collect(),
        };
        self.warnings.update(now, None, warnings, output);
    }

    /// Why the broker is lost, if it is.
    pub fn outage(&self) -> Option<&str> {
        self.lost.then(|| self.error.as_deref().unwrap_or("the broker does not answer"))
    }
}
