//! The engine's one listing, which all pools and the search for labels share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};

use super::{Docker, names::Selector, plan::Container, survey::describe};

/// Events and our own actions outdate a listing at once. This is for what the events miss.
const MAX_AGE: Duration = Duration::from_secs(2);

/// The containers under each selector, stopped ones too, oldest first.
#[derive(Default)]
pub struct Inventory(HashMap<Selector, Vec<Entry>>);

#[derive(Clone, PartialEq)]
pub struct Entry {
    /// Without its phase and its stopper.
    pub container: Container,
    pub state: Option<State>,
    /// Only those of a service's container, and only if some are for queuepace.
    pub labels: Option<HashMap<String, String>>,
}

impl Docker {
    /// No older than any action of ours, or any event of a pool's containers.
    pub(super) async fn inventory(&self) -> Result<Arc<Inventory>> {
        let list = async || Ok(Arc::new(Inventory::new(self.api.list().await?)));
        self.inventory.get(self.api.containers_changed.at(), MAX_AGE, list).await
    }
}

impl Inventory {
    fn new(newest_first: Vec<ContainerSummary>) -> Self {
        let mut inventory = Self::default();
        for summary in newest_first.iter().rev() {
            let Some(labels) = &summary.labels else { continue };
            for selector in Selector::matching(labels) {
                let for_us = matches!(selector, Selector::Service { .. })
                    && labels.keys().any(|key| key.starts_with("queuepace."));
                let labels = for_us.then(|| labels.clone());
                let entry = Entry { container: describe(summary), state: summary.state, labels };
                inventory.0.entry(selector).or_default().push(entry);
            }
        }
        inventory
    }

    pub fn of(&self, selector: &Selector) -> &[Entry] {
        self.0.get(selector).map_or(&[], Vec::as_slice)
    }

    /// Each pool's containers and each service's.
    pub fn in_project(&self, project: &str) -> impl Iterator<Item = (&Selector, &Vec<Entry>)> {
        self.0.iter().filter(move |(selector, _)| selector.project() == project)
    }
}
