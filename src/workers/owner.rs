//! The setup that workers belong to. Two setups may have the same project name by accident.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::Fingerprint;

/// Identifies a setup in its state folder, and in a label on each of its containers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// This and the project stay the same when the settings change.
    pub id: String,
    pub project: String,
    pub fingerprint: Fingerprint,
}

impl Identity {
    pub fn new(project: &str, fingerprint: Fingerprint) -> Self {
        Self { id: fingerprint.owner_id(project), project: project.into(), fingerprint }
    }

    /// Instances that share a leader lock are one setup, even if each has a state folder of its own.
    pub fn is_same_setup(&self, other: &Self) -> bool {
        self.id == other.id || self.fingerprint.has_same_broker(&other.fingerprint)
    }
}

/// The names under which a setup may have workers from earlier. The state folder stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FormerNames {
    /// The pools that the state of queuepace 0.1 showed to be this setup's.
    pub pools_of_0_1: BTreeSet<String>,
    /// The other projects that 0.1 took this setup's settings file for.
    pub projects: BTreeSet<String>,
    /// The names that a pool which is given by flags had before its queues changed.
    pub flag_pools: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Owner {
    pub identity: Identity,
    pub former_names: FormerNames,
    /// Another setup had the project's name first, and keeps the plain names for its workers.
    pub name_was_taken: bool,
    /// The folders of the settings files of other setups.
    pub other_folders: Vec<PathBuf>,
    /// The ids of the other setups in the state folder. Their workers are never adopted.
    pub other_ids: BTreeSet<String>,
    /// The name of the pool, if it is given by flags.
    pub flag_pool: Option<String>,
}

impl Owner {
    /// A setup of which only the project's name is known.
    pub fn named(project: &str) -> Self {
        let mut fingerprint = Fingerprint::default();
        fingerprint.name = project.into();
        Self { identity: Identity::new(project, fingerprint), ..Self::default() }
    }

    pub fn project(&self) -> &str {
        &self.identity.project
    }

    /// The Compose project or the Swarm stack with the setup's services. If its name comes from a
    /// folder, it follows that folder, as it does in Compose.
    pub fn stack(&self) -> &str {
        &self.identity.fingerprint.name
    }

    /// Whether `folder` holds the settings file, or gave its name to a project of flags.
    pub fn has_folder(&self, folder: &Path) -> bool {
        let fingerprint = &self.identity.fingerprint;
        let is_named_after_current = fingerprint.is_by_flags() && fingerprint.name_is_derived;
        let current = is_named_after_current.then(std::env::current_dir).and_then(Result::ok);
        let own = || fingerprint.folders().chain(current.as_deref());
        own().any(|own| own == folder)
            || folder.canonicalize().is_ok_and(|real| own().any(|own| own == real))
    }

    /// Whether a pool's workers from 0.1, which name no owner, are this setup's unless something
    /// shows otherwise. Only a name that comes from a folder is likely to be shared by accident.
    pub fn presumes_unlabelled(&self, pool: &str) -> bool {
        let fingerprint = &self.identity.fingerprint;
        let name_is_a_folder = fingerprint.name_is_derived && !fingerprint.is_by_flags();
        self.former_names.pools_of_0_1.contains(pool) || !(name_is_a_folder || self.name_was_taken)
    }
}
