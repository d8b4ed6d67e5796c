//! Decides which of the containers with a project's name belong to this setup.
//!
//! A container's label names its owner. The workers of 0.1 have no such label, and an instance of
//! this setup that knows the broker by another address writes another id into it. Such containers
//! are adopted if they have a pool's settings, or consume from its queues.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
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
    template::is_original,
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

/// Whether the project has containers that name no owner, and were made from a pool's settings.
pub fn has_workers_of_0_1(inventory: &Inventory, project: &str, pools: &[PoolSettings]) -> bool {
    pools.iter().any(|pool| {
        let containers = inventory.select(&ContainerSelector::pool(project, &pool.name));
        containers.iter().any(|listed| listed.owner.is_none() && is_made_from(listed, pool))
    })
}

/// The running containers with a pool's name that are left alone, but may be this setup's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Unclaimed {
    /// Those that name no owner.
    pub of_0_1: u32,
    /// Those of a setup with the same given name and vhost, and another address for the broker.
    pub of_other_address: u32,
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
    worker_names_may_clash: bool,
    /// The services that have had another setup's copies, each with the folder it was deployed
    /// from. They stay foreign while that setup needs no copy.
    foreign_services: BTreeSet<(ContainerSelector, Option<String>)>,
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
    pub fn selectors_of_all_names(
        &self,
        inventory: &Inventory,
        pool: &str,
    ) -> Vec<ContainerSelector> {
        let mut pools = vec![pool];
        if self.owner.flag_pool.as_deref() == Some(pool) {
            let former = self.owner.former_names.flag_pools.iter().map(String::as_str);
            // Beside a pool of flags, any other pool is that of a labelled service.
            pools.extend(former.filter(|name| !self.is_labelled_service(inventory, name)));
        }
        let names = self.projects().cartesian_product(pools);
        names.map(|(project, pool)| ContainerSelector::pool(project, pool)).collect()
    }

    fn is_labelled_service(&self, inventory: &Inventory, name: &str) -> bool {
        let service = inventory.select(&ContainerSelector::service(self.owner.stack(), name));
        service.iter().any(|listed| is_original(&listed.container) && listed.labels.is_some())
    }

    /// The project's name, and its former names.
    pub fn projects(&self) -> impl Iterator<Item = &str> {
        let former = self.owner.former_names.projects.iter().map(String::as_str);
        [self.owner.project()].into_iter().chain(former)
    }

    /// The id to put into the names of workers, if another setup may use the names without it.
    pub fn name_scope(&self) -> Option<&str> {
        let is_shared =
            self.owner.name_was_taken || self.findings.lock().unwrap().worker_names_may_clash;
        is_shared.then_some(&self.owner.identity.id)
    }

    /// This setup's containers among the selected ones. Of a Compose service, that is all or none.
    pub fn select(
        &self,
        inventory: &Inventory,
        selector: &ContainerSelector,
    ) -> Vec<ListedContainer> {
        if self.is_foreign_service(inventory, selector) {
            return Vec::new();
        }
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

    /// Whether an owner that a label names may turn out to be an instance of this setup.
    fn may_be_own(&self, owner: &Identity) -> bool {
        owner.fingerprint.has_same_vhost_name(&self.owner.identity.fingerprint)
            && !self.owner.other_ids.contains(&owner.id)
    }

    /// Whether the selected Compose service is another setup's, whose Compose project has the same
    /// name. It is if that setup scales it, or if it was deployed from that setup's folder.
    pub fn is_foreign_service(&self, inventory: &Inventory, selector: &ContainerSelector) -> bool {
        let fingerprint = &self.owner.identity.fingerprint;
        if !selector.is_service() || fingerprint.runs_in_project || !fingerprint.has_broker() {
            return false;
        }
        let service = inventory.select(selector);
        let deployed_from = service.iter().rev().find_map(|it| it.compose_folder.as_deref());
        let folder = deployed_from.map(Path::new);
        if service.is_empty() || folder.is_some_and(|folder| self.owner.has_folder(folder)) {
            return false;
        }
        let mut findings = self.findings.lock().unwrap();
        let deployment = (selector.clone(), deployed_from.map(String::from));
        let mut owners = service.iter().filter_map(|listed| listed.owner.as_deref());
        if owners.any(|owner| !self.is_own(&findings, owner) && self.yields_to(owner, folder)) {
            findings.foreign_services.insert(deployment.clone());
        }
        if findings.foreign_services.contains(&deployment) {
            return true;
        }
        let Some(folder) = folder.filter(|_| fingerprint.name_is_derived) else { return false };
        for owner in inventory.all().filter_map(|listed| listed.owner.as_deref()) {
            if !self.is_own(&findings, owner) {
                findings.other_folders.extend(owner.fingerprint.folders().map(PathBuf::from));
            }
        }
        findings.other_folders.contains(folder)
    }

    /// Whether the owner of a copy has a better claim to its service than this setup. A project's
    /// name that was given is a better claim than one that comes from some other folder.
    fn yields_to(&self, other: &Identity, deployed_from: Option<&Path>) -> bool {
        let (own, other) = (&self.owner.identity.fingerprint, &other.fingerprint);
        let is_on_other_vhost = !own.has_same_vhost_name(other);
        match (own.name_is_derived, other.name_is_derived) {
            (true, false) => true,
            (false, true) => {
                is_on_other_vhost && other.folders().any(|folder| Some(folder) == deployed_from)
            }
            _ => is_on_other_vhost,
        }
    }

    /// Examines the containers with a pool's name whose labels do not show them to be this setup's.
    pub async fn examine(
        &self,
        inventory: &Inventory,
        pool: &PoolSettings,
        consumers: ConsumerList<'_>,
    ) -> Unclaimed {
        let selectors = self.selectors_of_all_names(inventory, &pool.name);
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
        let name_is_given = !self.owner.identity.fingerprint.name_is_derived;
        let mut unclaimed = Unclaimed::default();
        for (selector, in_doubt) in selectors.iter().zip(in_doubt) {
            if inventory.select(selector).iter().any(|it| !self.owns(&findings, selector, it)) {
                findings.worker_names_may_clash = true;
            }
            for listed in in_doubt {
                if is_running(listed) && !self.owns(&findings, selector, listed) {
                    match listed.owner {
                        None => unclaimed.of_0_1 += 1,
                        Some(_) => unclaimed.of_other_address += u32::from(name_is_given),
                    }
                }
            }
        }
        unclaimed
    }

    /// Adopts the containers that were made from the pool's settings. Returns those still in doubt.
    fn examine_settings<'a>(
        &self,
        inventory: &'a Inventory,
        pool: &PoolSettings,
        selector: &ContainerSelector,
    ) -> Vec<&'a ListedContainer> {
        let members = self.selector(pool);
        let service = if members.is_service() { inventory.select(&members) } else { &[] };
        let service_is_own = !self.is_foreign_service(inventory, &members);
        let mut findings = self.findings.lock().unwrap();
        let containers = inventory.select(selector);
        if let Some(known) = findings.pools.get_mut(selector) {
            known.is_own.retain(|id, _| containers.iter().any(|it| it.container.id == *id));
        }
        let mut in_doubt = Vec::new();
        for listed in containers {
            let id = &listed.container.id;
            let owner = listed.owner.as_deref();
            if owner.is_some_and(|owner| self.is_own(&findings, owner)) {
                continue;
            }
            let is_adopted =
                findings.pools.get(selector).is_some_and(|it| it.is_own.get(id) == Some(&true));
            if service.iter().any(|member| member.container.id == *id) {
                findings.of_pool(selector).is_own.insert(id.clone(), service_is_own);
            } else if !is_adopted && owner.is_none_or(|owner| self.may_be_own(owner)) {
                if is_made_from(listed, pool) {
                    findings.adopt(selector, listed);
                } else {
                    in_doubt.push(listed);
                }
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
        let consumes = |listed: &&ListedContainer| {
            listed.container.addresses.iter().any(|address| addresses.contains(address))
        };
        let consuming_versions: HashSet<_> =
            containers.iter().filter(consumes).map(|listed| &listed.container.version).collect();
        // Behind NAT, the broker shows an address that is no container's, and that may be anyone's.
        // An empty list shows nothing either: workers reconnect after a restart of the broker.
        let known_addresses: HashSet<_> =
            inventory.all().flat_map(|it| it.container.addresses.clone()).collect();
        let consumers_are_known = !addresses.is_empty() && addresses.is_subset(&known_addresses);

        let mut findings = self.findings.lock().unwrap();
        // If some containers without this setup's label have been told apart from the rest, by
        // their settings, their label or their connection, the rest may be another setup's.
        let without_own_label = containers.iter().filter(|listed| {
            listed.owner.as_deref().is_none_or(|owner| !self.is_own(&findings, owner))
        });
        let are_of_two_kinds =
            in_doubt.iter().any(consumes) || in_doubt.len() < without_own_label.count();
        let should_consume = |it: &&ListedContainer| {
            is_running(it) && names::stop_mark(&it.container.name).is_none()
        };
        let work_elsewhere = consumers_are_known && in_doubt.iter().any(should_consume);
        let is_presumed =
            self.owner.presumes_unlabelled(pool) && !are_of_two_kinds && !work_elsewhere;
        for listed in in_doubt {
            if consuming_versions.contains(&listed.container.version) {
                findings.adopt(selector, listed);
            } else {
                let is_own = is_presumed && listed.owner.is_none();
                findings.of_pool(selector).is_own.insert(listed.container.id.clone(), is_own);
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

/// Whether a container has a pool's settings and the name of its image, whichever image that name
/// stood for at the time.
fn is_made_from(listed: &ListedContainer, pool: &PoolSettings) -> bool {
    let Target::Image(settings) = &pool.target else { return false };
    let has_image_name = match (&listed.image_name, &listed.owner) {
        (Some(name), _) => short_image_name(name) == short_image_name(&settings.image),
        (None, Some(owner)) => owner.fingerprint.has_pool_image(pool),
        (None, None) => true,
    };
    has_image_name && container_version(settings, &listed.image_id) == listed.container.version
}

/// An image's name without the default registry and tag, which Podman adds.
fn short_image_name(name: &str) -> &str {
    let prefixes = ["docker.io/library/", "docker.io/", "localhost/"];
    let name = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    name.strip_suffix(":latest").unwrap_or(name)
}

fn is_running(listed: &ListedContainer) -> bool {
    listed.state == Some(ListedState::RUNNING)
}
