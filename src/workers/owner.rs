//! The setup that workers belong to. Two setups may have the same project name by accident.

use std::{collections::BTreeSet, path::PathBuf};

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
pub struct Heritage {
    /// The pools that the state of queuepace 0.1 showed to be this setup's.
    pub pools_of_0_1: BTreeSet<String>,
    /// The other projects that 0.1 took this setup's settings file for.
    pub former_projects: BTreeSet<String>,
    /// The names that a pool which is given by flags had before its queues changed.
    pub former_pools: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Owner {
    pub identity: Identity,
    pub heritage: Heritage,
    /// Another setup had the project's name first, and keeps the plain names for its workers.
    pub came_second: bool,
    /// The folders of the settings files of other setups.
    pub other_folders: Vec<PathBuf>,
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

    /// Whether a pool's workers from 0.1, which name no owner, are this setup's unless something
    /// shows otherwise. Only a name that comes from a folder is likely to be shared by accident.
    pub fn presumes_unlabelled(&self, pool: &str) -> bool {
        let fingerprint = &self.identity.fingerprint;
        let name_is_a_folder = fingerprint.name_is_derived && !fingerprint.is_by_flags();
        self.heritage.pools_of_0_1.contains(pool) || !(name_is_a_folder || self.came_second)
    }
}
