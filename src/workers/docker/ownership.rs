//! Decides which of the containers with a project's name belong to this setup.
//!
//! A label names the owner. Where it is missing, as on the workers of 0.1, or names the broker by
//! another address, the container's settings and its connection to the broker decide.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use bollard::models::ContainerSummaryStateEnum as ListedState;
use itertools::Itertools;
use tokio::time::Instant;

use super::{
    inventory::{Inventory, ListedContainer},
    names::{self, ContainerSelector},
    version::container_version,
};
use crate::{
    config::{PoolSettings, Target},
    model::Consumer,
    workers::{ConsumerList, Identity, Owner},
};

/// How often the broker is asked about containers that have not been shown to be this setup's.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The owner that a container's label names.
pub struct FoundOwner {
    pub identity: Identity,
    /// Whether the container was created from the settings of one of this instance's pools.
    pub has_same_workers: bool,
}

/// The owners of all containers on the engine. Within a pool, the newest is first.
pub fn find_owners(inventory: &Inventory, pools: &[PoolSettings]) -> Vec<FoundOwner> {
    let containers = inventory.all().rev().filter_map(|it| Some((it, it.owner.as_deref()?)));
    let found = containers.map(|(listed, identity)| FoundOwner {
        identity: identity.clone(),
        has_same_workers: pools.iter().any(|pool| is_made_from(listed, pool)),
    });
    found
        .dedup_by(|a, b| a.identity == b.identity && a.has_same_workers == b.has_same_workers)
        .collect()
}

pub struct Ownership {
    pub owner: Owner,
    findings: Mutex<Findings>,
}

#[derive(Default)]
struct Findings {
    /// The ids of owners that have turned out to be instances of this setup.
    adopted_owners: HashSet<String>,
    pools: BTreeMap<ContainerSelector, PoolFindings>,
    /// A container has been seen that has a pool's name, and is not known to be this setup's.
    has_namesake: bool,
    /// The folders of the settings files of the other setups that have been seen.
    other_folders: HashSet<PathBuf>,
}

struct PoolFindings {
    /// Whether each container that has been examined is this setup's, by id.
    is_own: HashMap<String, bool>,
    examined_at: Instant,
}

impl Ownership {
    pub fn new(owner: Owner) -> Self {
        let other_folders = owner.other_folders.iter().cloned().collect();
        Self { owner, findings: Mutex::new(Findings { other_folders, ..Findings::default() }) }
    }

    /// Selects the workers of a pool.
    pub fn selector(&self, pool: &PoolSettings) -> ContainerSelector {
        match &pool.target {
            Target::Compose { service } => ContainerSelector::service(self.owner.stack(), service),
            _ => ContainerSelector::pool(self.owner.project(), &pool.name),
        }
    }

    /// Selects the containers that queuepace has created for a pool, under any of its names.
    pub fn selectors_of_all_names(&self, pool: &str) -> Vec<ContainerSelector> {
        let heritage = &self.owner.heritage;
        let former_pools = heritage.former_pools.iter().map(String::as_str);
        let pools = [pool].into_iter().chain(former_pools);
        let names = self.projects().cartesian_product(pools.collect_vec());
        names.map(|(project, pool)| ContainerSelector::pool(project, pool)).collect()
    }

    /// The project's name, and its former names.
    pub fn projects(&self) -> impl Iterator<Item = &str> {
        let former = self.owner.heritage.former_projects.iter().map(String::as_str);
        [self.owner.project()].into_iter().chain(former)
    }

    /// What worker names are made distinct with, if another setup may use the plain ones.
    pub fn name_scope(&self) -> Option<&str> {
        let is_shared = self.owner.came_second || self.findings.lock().unwrap().has_namesake;
        is_shared.then_some(&self.owner.identity.id)
    }

    /// This setup's containers among the selected ones. A Compose service is one whole.
    pub fn select(
        &self,
        inventory: &Inventory,
        selector: &ContainerSelector,
    ) -> Vec<ListedContainer> {
        let findings = self.findings.lock().unwrap();
        let containers = inventory.select(selector).iter();
        containers.filter(|listed| self.owns(&findings, selector, listed)).cloned().collect()
    }

    fn owns(
        &self,
        findings: &Findings,
        selector: &ContainerSelector,
        listed: &ListedContainer,
    ) -> bool {
        let ContainerSelector::Pool { pool, .. } = selector else { return true };
        let examined =
            findings.pools.get(selector).and_then(|it| it.is_own.get(&listed.container.id));
        match &listed.owner {
            Some(owner) => self.is_own(findings, owner) || examined == Some(&true),
            None => examined.copied().unwrap_or_else(|| self.owner.presumes_unlabelled(pool)),
        }
    }

    fn is_own(&self, findings: &Findings, owner: &Identity) -> bool {
        self.owner.identity.is_same_setup(owner) || findings.adopted_owners.contains(&owner.id)
    }

    /// Whether a Compose service was deployed from the folder of another setup, which has the same
    /// name as this one's folder.
    pub fn is_foreign_service(&self, inventory: &Inventory, service: &[ListedContainer]) -> bool {
        let fingerprint = &self.owner.identity.fingerprint;
        let deployed_from = service.iter().rev().find_map(|it| it.compose_folder.as_deref());
        let Some(folder) = deployed_from.map(Path::new) else { return false };
        if !fingerprint.name_is_derived || fingerprint.folders().contains(&folder) {
            return false;
        }
        let mut findings = self.findings.lock().unwrap();
        for owner in inventory.all().filter_map(|listed| listed.owner.as_deref()) {
            if !self.is_own(&findings, owner) {
                findings.other_folders.extend(owner.fingerprint.folders().map(PathBuf::from));
            }
        }
        findings.other_folders.contains(folder)
    }

    /// Examines the containers with a pool's name whose labels do not show them to be this setup's.
    /// Returns how many are running that name no owner, and are left alone.
    pub async fn examine(
        &self,
        inventory: &Inventory,
        pool: &PoolSettings,
        consumers: ConsumerList<'_>,
    ) -> u32 {
        let selectors = self.selectors_of_all_names(&pool.name);
        // The settings alone often decide, and that costs no request.
        let in_doubt = |selector| self.examine_settings(inventory, pool, selector);
        let in_doubt = selectors.iter().map(in_doubt).collect_vec();
        if selectors.iter().zip(&in_doubt).any(|(selector, doubts)| self.is_due(selector, doubts)) {
            let consumers = consumers.await;
            for (selector, doubts) in selectors.iter().zip(&in_doubt) {
                self.examine_consumers(inventory, selector, doubts, consumers.as_deref());
            }
        }

        let mut findings = self.findings.lock().unwrap();
        let mut unlabelled = 0;
        for selector in &selectors {
            for listed in inventory.select(selector) {
                if !self.owns(&findings, selector, listed) {
                    findings.has_namesake = true;
                    unlabelled += u32::from(listed.owner.is_none() && is_running(listed));
                }
            }
        }
        unlabelled
    }

    /// Adopts the containers that were made from the pool's settings. Returns those still in doubt.
    fn examine_settings<'a>(
        &self,
        inventory: &'a Inventory,
        pool: &PoolSettings,
        selector: &ContainerSelector,
    ) -> Vec<&'a ListedContainer> {
        let mut findings = self.findings.lock().unwrap();
        let containers = inventory.select(selector);
        if let Some(known) = findings.pools.get_mut(selector) {
            known.is_own.retain(|id, _| containers.iter().any(|it| it.container.id == *id));
        }
        let service = Some(self.selector(pool)).filter(ContainerSelector::is_service);
        let service = service.map_or(&[][..], |service| inventory.select(&service));
        let mut in_doubt = Vec::new();
        for listed in containers {
            let id = &listed.container.id;
            let is_adopted =
                findings.pools.get(selector).is_some_and(|it| it.is_own.get(id) == Some(&true));
            let owner = listed.owner.as_deref();
            if is_adopted || owner.is_some_and(|owner| self.is_own(&findings, owner)) {
                continue;
            }
            let fingerprint = &self.owner.identity.fingerprint;
            let may_be_own = owner.is_none_or(|it| it.fingerprint.has_same_vhost_name(fingerprint));
            if service.iter().any(|member| member.container.id == *id) {
                findings.of_pool(selector).is_own.insert(id.clone(), true);
            } else if may_be_own && is_made_from(listed, pool) {
                findings.adopt(selector, listed);
            } else if may_be_own {
                in_doubt.push(listed);
            }
        }
        in_doubt
    }

    fn is_due(&self, selector: &ContainerSelector, in_doubt: &[&ListedContainer]) -> bool {
        let findings = self.findings.lock().unwrap();
        in_doubt.iter().any(|listed| match findings.pools.get(selector) {
            Some(known) if known.is_own.contains_key(&listed.container.id) => {
                is_running(listed) && known.examined_at.elapsed() >= RECHECK_INTERVAL
            }
            _ => true,
        })
    }

    /// Adopts the containers that consume from the pool's queues, and others of their version.
    fn examine_consumers(
        &self,
        inventory: &Inventory,
        selector: &ContainerSelector,
        in_doubt: &[&ListedContainer],
        consumers: Option<&[Consumer]>,
    ) {
        let ContainerSelector::Pool { pool, .. } = selector else { return };
        let addresses: HashSet<_> = consumers.into_iter().flatten().map(|it| it.address).collect();
        let containers = inventory.select(selector);
        let consuming_versions: HashSet<_> = containers
            .iter()
            .filter(|it| it.container.addresses.iter().any(|address| addresses.contains(address)))
            .map(|listed| &listed.container.version)
            .collect();
        // Behind NAT, the broker shows an address that is no container's, and that may be anyone's.
        let known_addresses: HashSet<_> =
            inventory.all().flat_map(|it| it.container.addresses.clone()).collect();
        let consumers_are_known = consumers.is_some() && addresses.is_subset(&known_addresses);

        let mut findings = self.findings.lock().unwrap();
        // If some containers differ from the rest in what they show, two setups use the name.
        let has_namesake = !consuming_versions.is_empty() || in_doubt.len() < containers.len();
        let should_consume = |it: &&ListedContainer| {
            is_running(it) && names::stop_mark(&it.container.name).is_none()
        };
        let work_elsewhere = consumers_are_known && in_doubt.iter().any(should_consume);
        let is_presumed = self.owner.presumes_unlabelled(pool) && !has_namesake && !work_elsewhere;
        for listed in in_doubt {
            if consuming_versions.contains(&listed.container.version) {
                findings.adopt(selector, listed);
            } else {
                let is_own = findings.of_pool(selector).is_own.entry(listed.container.id.clone());
                is_own.or_insert(is_presumed && listed.owner.is_none());
            }
        }
        findings.of_pool(selector).examined_at = Instant::now();
    }
}

impl Findings {
    fn of_pool(&mut self, selector: &ContainerSelector) -> &mut PoolFindings {
        let new = || PoolFindings { is_own: HashMap::new(), examined_at: Instant::now() };
        self.pools.entry(selector.clone()).or_insert_with(new)
    }

    fn adopt(&mut self, selector: &ContainerSelector, listed: &ListedContainer) {
        self.of_pool(selector).is_own.insert(listed.container.id.clone(), true);
        self.adopted_owners.extend(listed.owner.as_ref().map(|owner| owner.id.clone()));
    }
}

/// Whether a container has a pool's settings, whichever image its tag stood for at the time.
fn is_made_from(listed: &ListedContainer, pool: &PoolSettings) -> bool {
    let Target::Image(settings) = &pool.target else { return false };
    container_version(settings, &listed.image_id) == listed.container.version
}

fn is_running(listed: &ListedContainer) -> bool {
    listed.state == Some(ListedState::RUNNING)
}
