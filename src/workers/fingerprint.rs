//! What a setup's settings show of its identity.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    config::{Settings, Target},
    model::sha256_hex,
};

const DIGEST_DIGITS: usize = 12;
/// Every worker carries the fingerprint in a label, so a setup with many queues keeps a sample.
const MAX_QUEUES: usize = 8;

/// The state folder and the workers' labels store it, so its serialized form must stay readable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fingerprint {
    /// The project's name according to the settings.
    pub name: String,
    /// Whether that name comes from a folder or from flags, and so changes with them.
    pub name_is_derived: bool,
    /// The paths of the settings file: as it was given, and then with links kept or resolved.
    /// Empty without a file.
    pub files: Vec<String>,
    /// This and the following fields hold digests.
    vhost: String,
    nodes: BTreeSet<String>,
    /// Each stands for a pool and one of its queues. A Compose service belongs to the project of
    /// its folder whatever it consumes, so its queues are left out.
    queues: BTreeSet<String>,
    /// The image of a pool that is given by flags, without its tag.
    image: Option<String>,
}

impl Fingerprint {
    pub fn new(settings: &Settings, name: &str, name_is_derived: bool) -> Self {
        let amqp = &settings.broker.amqp;
        let by_flags = settings.file.is_none();
        let pools = settings.pools.iter().filter(|it| !matches!(it.target, Target::Compose { .. }));
        let queues = pools.flat_map(|pool| {
            // A pool that is given by flags is named after whichever queue comes first.
            pool.queues
                .iter()
                .map(|queue| digest(&[if by_flags { queue } else { &pool.name }, queue]))
        });
        let image = match settings.pools.first().map(|pool| &pool.target) {
            Some(Target::Image(image)) if by_flags => Some(digest(&[without_tag(&image.image)])),
            _ => None,
        };
        Self {
            name: name.into(),
            name_is_derived,
            files: settings.file.as_deref().map(paths_of).unwrap_or_default(),
            vhost: digest(&[&amqp.vhost]),
            nodes: amqp
                .nodes
                .iter()
                .map(|node| digest(&[&node.host, &node.port.to_string()]))
                .collect(),
            queues: queues.sorted().dedup().take(MAX_QUEUES).collect(),
            image,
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

    pub fn file_is_gone(&self) -> bool {
        self.files.first().is_some_and(|file| !Path::new(file).exists())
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

    pub fn has_same_image(&self, other: &Self) -> bool {
        self.image == other.image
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
