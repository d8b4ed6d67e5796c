//! Finds the pools that the project's services describe in their labels or annotations.

use super::{EngineSet, LabelledService};
use crate::config::{PoolSettings, Settings, pool_from_labels};

#[derive(Clone, Default, PartialEq)]
pub struct DiscoveredPools {
    pub pools: Vec<PoolSettings>,
    /// What is wrong with the labels of the services that are left out.
    pub problems: Vec<String>,
    /// Why an engine could not be searched.
    pub failures: Vec<String>,
}

/// The pools of the settings, and those of the other services' labels.
pub async fn discover_pools(
    engine: &dyn EngineSet,
    project: &str,
    settings: &Settings,
) -> DiscoveredPools {
    let (given, search) = (&settings.pools, engine.labelled(settings).await);
    let mut found =
        DiscoveredPools { pools: given.to_vec(), problems: Vec::new(), failures: search.failures };
    for LabelledService { name, service, labels } in search.found {
        if given.iter().any(|pool| pool.target.service_ref().as_ref() == Some(&service)) {
            continue;
        }
        match pool_from_labels(&name, &service, &labels, &settings.customs) {
            Some(Ok(pool)) => match (settings.knows_broker_of(&pool).err())
                .or_else(|| found.pools.iter().find_map(|other| pool.clash_with(other)))
            {
                Some(clash) => found.problems.push(format!("{service}: {clash}")),
                None => found.pools.push(pool),
            },
            Some(Err(invalid)) => found.problems.push(invalid.0),
            None => {}
        }
    }
    if found.pools.is_empty() && found.problems.is_empty() && found.failures.is_empty() {
        let mark = match &settings.namespace {
            Some(namespace) => format!("annotate a workload in namespace `{namespace}`"),
            None => format!("label a service of project `{project}`"),
        };
        found.problems.push(format!(
            "there is no pool: {mark} with queuepace.sla, \
             pass --queue, --image and --sla, or write a settings file"
        ));
    }
    found
}
