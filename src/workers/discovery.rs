//! Finds the pools that the project's services describe in their labels or annotations.

use super::{Engines, LabelledService};
use crate::config::{Invalid, PoolSettings, Settings, pool_from_labels};

#[derive(Clone, Default, PartialEq)]
pub struct DiscoveredPools {
    pub pools: Vec<PoolSettings>,
    /// Why the labels of a service were rejected, or why there is no pool at all.
    pub problems: Vec<String>,
    /// Why an engine could not be searched.
    pub failures: Vec<String>,
}

/// Returns the pools in `settings`, followed by those that other services describe in their labels.
pub async fn discover_pools(
    engines: &Engines,
    project: &str,
    settings: &Settings,
) -> DiscoveredPools {
    let discovery = engines.discover(settings).await;
    let mut pools = settings.pools.clone();
    let mut problems = Vec::new();
    for LabelledService { name, service, labels } in discovery.found {
        let uses_service =
            |pool: &PoolSettings| pool.target.service_ref().as_ref() == Some(&service);
        if settings.pools.iter().any(uses_service) {
            continue;
        }
        match pool_from_labels(&name, &service, &labels, &settings.custom_metrics) {
            Some(Ok(pool)) => match conflict(&pool, &pools, settings) {
                Some(conflict) => problems.push(format!("{service}: {conflict}")),
                None => pools.push(pool),
            },
            Some(Err(Invalid(problem))) => problems.push(problem),
            None => {}
        }
    }
    if pools.is_empty() && problems.is_empty() && discovery.failures.is_empty() {
        problems.push(no_pool_message(project, settings));
    }
    DiscoveredPools { pools, problems, failures: discovery.failures }
}

/// Explains why `pool` cannot be added to `others`, if it cannot.
fn conflict(pool: &PoolSettings, others: &[PoolSettings], settings: &Settings) -> Option<String> {
    if let Err(unknown_broker) = settings.check_broker_of(pool) {
        return Some(unknown_broker);
    }
    others.iter().find_map(|other| pool.conflict_with(other))
}

fn no_pool_message(project: &str, settings: &Settings) -> String {
    let remedy = match &settings.namespace {
        Some(namespace) => format!("annotate a workload in namespace `{namespace}`"),
        None => format!("label a service of project `{project}`"),
    };
    format!(
        "there is no pool: {remedy} with queuepace.sla, \
         pass --queue, --image and --sla, or write a settings file"
    )
}
