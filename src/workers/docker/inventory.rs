//! The engine's list of containers, grouped by pool and by Compose service.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
};

use bollard::models::{ContainerSummary, ContainerSummaryStateEnum, EndpointSettings};

use super::{
    names::{
        self, COMPOSE_FOLDER, COMPOSE_HASH, COMPOSE_NUMBER, ContainerSelector, DETACHED_AT,
        GIVEN_FILES, NUMBER, OWNER, POOL, VERSION, WEIGHT,
    },
    plan::{Container, ContainerPhase, ContainerRole},
};
use crate::{config::LABEL_PREFIX, workers::Identity};

/// The containers that each selector matches, including stopped ones, oldest first.
pub struct Inventory(BTreeMap<ContainerSelector, Vec<ListedContainer>>);

#[derive(Clone, PartialEq)]
pub struct ListedContainer {
    /// Its `phase` only tells whether it has ever been started. Its `stopped_by` and
    /// `signal_unconfirmed` are not filled in yet.
    pub container: Container,
    pub state: Option<ContainerSummaryStateEnum>,
    /// Kept only under a Compose service, and only if the container has a `queuepace.*` label.
    pub labels: Option<HashMap<String, String>>,
    pub image_id: String,
    /// The image's name. The engine lists none once that name stands for another image.
    pub image_name: Option<String>,
    /// The label with the paths of the files that a copy was given.
    pub given_files: Option<String>,
    /// `None` for a container of Compose or of queuepace 0.1.
    pub owner: Option<Arc<Identity>>,
    /// The folder that Compose deployed the container's service from.
    pub compose_folder: Option<String>,
}

impl Inventory {
    pub fn new(newest_first: &[ContainerSummary]) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let mut owners = HashMap::new();
        for summary in newest_first.iter().rev() {
            let Some(labels) = &summary.labels else { continue };
            let owner = labels.get(OWNER).and_then(|label| {
                let parse = || serde_json::from_str(label).ok().map(Arc::new);
                owners.entry(label).or_insert_with(parse).clone()
            });
            for selector in ContainerSelector::matching(labels) {
                let may_describe_pool =
                    selector.is_service() && labels.keys().any(|key| key.starts_with(LABEL_PREFIX));
                groups.entry(selector).or_default().push(ListedContainer {
                    container: from_summary(summary, labels),
                    state: summary.state,
                    labels: if may_describe_pool { Some(labels.clone()) } else { None },
                    image_id: summary.image_id.clone().unwrap_or_default(),
                    image_name: summary.image.clone().filter(|image| !is_image_id(image)),
                    given_files: labels.get(GIVEN_FILES).cloned(),
                    owner: owner.clone(),
                    compose_folder: labels.get(COMPOSE_FOLDER).cloned(),
                });
            }
        }
        Self(groups)
    }

    pub fn select(&self, selector: &ContainerSelector) -> &[ListedContainer] {
        self.0.get(selector).map_or(&[], Vec::as_slice)
    }

    /// A copy of a Compose service's container occurs twice.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &ListedContainer> {
        self.0.values().flatten()
    }

    /// The containers of each pool and of each service in a project, sorted by its name.
    pub fn in_project(
        &self,
        project: &str,
    ) -> impl Iterator<Item = (&ContainerSelector, &Vec<ListedContainer>)> {
        self.0.iter().filter(move |(selector, _)| selector.project() == project)
    }
}

fn from_summary(summary: &ContainerSummary, labels: &HashMap<String, String>) -> Container {
    let label = |key| labels.get(key).map(String::as_str);
    let numeric_label = |key| label(key)?.parse().ok();
    let version = match label(VERSION) {
        Some(version) => version.into(),
        // Compose's hash of the settings does not always change with the image.
        None => names::digest(label(COMPOSE_HASH).into_iter().chain(summary.image_id.as_deref())),
    };
    let role = match label(POOL) {
        Some(_) => ContainerRole::Disposable,
        None => ContainerRole::Original { has_fixed_address: has_fixed_address(summary) },
    };
    let phase = match summary.state {
        Some(ContainerSummaryStateEnum::CREATED) => ContainerPhase::Created,
        _ => ContainerPhase::Running,
    };
    Container {
        phase,
        id: summary.id.clone().unwrap_or_default(),
        name: own_name(summary).into(),
        number: numeric_label(NUMBER).or_else(|| numeric_label(COMPOSE_NUMBER)).unwrap_or(0),
        weight: numeric_label(WEIGHT).unwrap_or(1),
        version,
        role,
        addresses: addresses(summary),
        detached_at: label(DETACHED_AT).and_then(|time| time.parse().ok()),
        ..Container::default()
    }
}

fn is_image_id(image: &str) -> bool {
    image.starts_with("sha256:") || names::is_full_id(image) || names::is_short_id(image)
}

/// A legacy link adds further names of the form `/OTHER/ALIAS`.
fn own_name(summary: &ContainerSummary) -> &str {
    let mut names = summary.names.iter().flatten().map(|name| name.trim_start_matches('/'));
    names.find(|name| !name.contains('/')).unwrap_or_default()
}

fn endpoints(summary: &ContainerSummary) -> impl Iterator<Item = &EndpointSettings> {
    let networks = summary.network_settings.iter().flat_map(|settings| &settings.networks);
    networks.flat_map(HashMap::values)
}

fn addresses(summary: &ContainerSummary) -> Vec<IpAddr> {
    endpoints(summary)
        .flat_map(|endpoint| [&endpoint.ip_address, &endpoint.global_ipv6_address])
        .filter_map(|address| address.as_ref()?.parse().ok())
        .collect()
}

fn has_fixed_address(summary: &ContainerSummary) -> bool {
    let publishes_port = summary.ports.iter().flatten().any(|port| port.public_port.is_some());
    let has_static_ip = endpoints(summary)
        .flat_map(|endpoint| &endpoint.ipam_config)
        .flat_map(|config| config.ipv4_address.iter().chain(&config.ipv6_address))
        .any(|address| !address.is_empty());
    publishes_port || has_static_ip
}
