//! What a setup's settings show of its identity.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    config::{AmqpSettings, PoolSettings, Settings, Target},
    model::sha256_hex,
};

const DIGEST_DIGITS: usize = 12;
/// Every worker carries the fingerprint in a label, so a setup with many pools keeps a sample.
const MAX_DIGESTS: usize = 8;

/// The state folder and the workers' labels store it, so its serialized form must stay readable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fingerprint {
    /// The project's name according to the settings.
    pub name: String,
    /// Whether that name comes from a folder or from flags, and so changes with them.
    pub name_is_derived: bool,
    /// Whether that name is that of the Compose project or the stack that queuepace runs in.
    pub runs_in_project: bool,
    /// The paths of the settings file: as it was given, and then with links kept or resolved.
    /// Empty without a file.
    pub files: Vec<String>,
    /// This and the following fields hold digests.
    vhost: String,
    nodes: BTreeSet<String>,
    /// Each stands for a pool, one of its queues, and its broker unless that is the default one.
    queues: BTreeSet<String>,
    /// The Compose services of the pools.
    services: BTreeSet<String>,
    /// Each stands for a pool and its image, with the tag.
    pool_images: BTreeSet<String>,
    /// What a pool that is given by flags runs: its command and its image without the tag, or its
    /// workload on a cluster.
    program: Option<String>,
}

impl Fingerprint {
    pub fn new(settings: &Settings, name: &str, name_is_derived: bool) -> Self {
        let amqp = &settings.broker.amqp;
        let pools = &settings.pools;
        let services = pools.iter().filter_map(|pool| match &pool.target {
            Target::Compose { service } => Some(digest(&[service])),
            _ => None,
        });
        Self {
            name: name.into(),
            name_is_derived,
            runs_in_project: false,
            files: settings.file.as_deref().map(paths_of).unwrap_or_default(),
            vhost: digest(&[&amqp.vhost]),
            nodes: node_digests(amqp),
            queues: sample(pools.iter().flat_map(|pool| queue_digests(settings, pool))),
            services: sample(services),
            pool_images: sample(pools.iter().filter_map(pool_image_digest)),
            program: pools.first().filter(|_| settings.file.is_none()).and_then(program_digest),
        }
    }

    /// The id for a new setup. Instances with equal settings arrive at the same one.
    pub fn owner_id(&self, project: &str) -> String {
        digest(&[project, &self.vhost, self.nodes.first().map_or("", String::as_str)])
    }

    pub fn has_broker(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn has_same_vhost_name(&self, other: &Self) -> bool {
        self.vhost == other.vhost
    }

    /// Whether both use one vhost of one broker, as far as the addresses show.
    pub fn has_same_broker(&self, other: &Self) -> bool {
        self.has_same_vhost_name(other) && !self.nodes.is_disjoint(&other.nodes)
    }

    pub fn has_file(&self, path: &str) -> bool {
        self.files.iter().any(|file| file == path)
    }

    pub fn has_same_file(&self, other: &Self) -> bool {
        other.files.iter().any(|file| self.has_file(file))
    }

    pub fn is_by_flags(&self) -> bool {
        self.files.is_empty()
    }

    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().filter_map(|file| Path::new(file).parent())
    }

    pub fn has_queues(&self) -> bool {
        !self.queues.is_empty()
    }

    pub fn shares_a_queue(&self, other: &Self) -> bool {
        !self.queues.is_disjoint(&other.queues)
    }

    pub fn has_same_queues(&self, other: &Self) -> bool {
        self.has_queues() && self.queues == other.queues
    }

    /// Settings without a pool scale all labelled services, so two such settings share those.
    pub fn shares_a_service(&self, other: &Self) -> bool {
        !self.services.is_disjoint(&other.services) || !(self.has_queues() || other.has_queues())
    }

    /// Whether both have a pool of the same name, image and tag.
    pub fn shares_a_pool_image(&self, other: &Self) -> bool {
        !self.pool_images.is_disjoint(&other.pool_images)
    }

    /// Whether the settings had a pool of this one's name, image and tag.
    pub fn has_pool_image(&self, pool: &PoolSettings) -> bool {
        pool_image_digest(pool).is_some_and(|digest| self.pool_images.contains(&digest))
    }

    /// Whether both are given by flags, and their workers run the same program.
    pub fn has_same_program(&self, other: &Self) -> bool {
        self.program.is_some() && self.program == other.program
    }
}

fn sample(digests: impl Iterator<Item = String>) -> BTreeSet<String> {
    digests.sorted().dedup().take(MAX_DIGESTS).collect()
}

fn node_digests(amqp: &AmqpSettings) -> BTreeSet<String> {
    amqp.nodes.iter().map(|node| digest(&[&node.host, &node.port.to_string()])).collect()
}

fn queue_digests(settings: &Settings, pool: &PoolSettings) -> Vec<String> {
    let broker = pool.broker.as_ref().and_then(|name| settings.brokers.get(name));
    let broker = broker.map_or_else(String::new, |broker| {
        digest(&[&broker.amqp.vhost, &node_digests(&broker.amqp).iter().join(",")])
    });
    let queue_digest = |queue: &String| {
        // A pool that is given by flags is named after whichever queue comes first.
        let pool = if settings.file.is_none() { queue } else { &pool.name };
        digest(&[pool, queue, &broker])
    };
    pool.queues.iter().map(queue_digest).collect()
}

fn pool_image_digest(pool: &PoolSettings) -> Option<String> {
    let Target::Image(settings) = &pool.target else { return None };
    Some(digest(&[&pool.name, &settings.image]))
}

fn program_digest(pool: &PoolSettings) -> Option<String> {
    match &pool.target {
        Target::Image(it) => Some(digest(&[without_tag(&it.image), &it.command.join("\0")])),
        // Unrelated Compose projects often have services of the same name.
        Target::Compose { .. } => None,
        target => Some(digest(&[&target.service_ref()?.to_string()])),
    }
}

fn digest(parts: &[&str]) -> String {
    sha256_hex(&parts.join("\0"))[..DIGEST_DIGITS].into()
}

fn without_tag(image: &str) -> &str {
    let name_start = image.rfind('/').map_or(0, |slash| slash + 1);
    image[name_start..].find([':', '@']).map_or(image, |tag| &image[..name_start + tag])
}

fn paths_of(file: &Path) -> Vec<String> {
    // Only the shell knows through which links the current folder was entered.
    let shell_folder = std::env::var_os("PWD").map(PathBuf::from);
    let real = file.canonicalize().ok();
    let through_links = shell_folder.map(|folder| folder.join(file));
    let through_links =
        through_links.filter(|path| real.is_some() && path.canonicalize().ok() == real);
    let paths = [std::path::absolute(file).ok(), through_links, real].into_iter().flatten();
    paths.map(|path| path.display().to_string()).unique().collect()
}
