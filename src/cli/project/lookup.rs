//! Finds the setup that an instance's settings belong to, or begins a new one.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{
    Setup,
    kinship::{Kinship, kinship},
    records::{self, SetupFolder, SetupRecord},
};
use crate::{
    api::StateDir,
    config::Settings,
    model::sha256_hex,
    workers::{Fingerprint, FormerNames, FoundOwner, Identity, Owner},
};

/// The length of the digest that tells apart two projects of one name on one vhost.
const NAME_SUFFIX_DIGITS: usize = 6;

/// What the engine and the broker show. Both are asked only if the state folder is not enough.
pub trait Surroundings {
    async fn owners_on_engine(&self) -> Vec<FoundOwner>;

    /// Whether 0.1 left workers in the project that were made from this instance's settings.
    async fn has_workers_of_0_1(&self, project: &str) -> bool;

    /// Whether an instance holds the project's leader lock on this instance's broker.
    async fn has_leader(&self, project: &str) -> bool;
}

pub struct Lookup<'a, S> {
    pub settings: &'a Settings,
    pub state: &'a StateDir,
    pub fingerprint: Fingerprint,
    pub surroundings: &'a S,
}

/// A setup as it was last recorded, or as it begins.
pub struct Found {
    pub record: SetupRecord,
    pub folder: PathBuf,
}

/// What a setup is looked up for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    DryRun,
    OtherCommand,
}

impl<S: Surroundings> Lookup<'_, S> {
    /// Finds the setup, records its present settings, and marks it as running.
    pub async fn claim(&self) -> Setup {
        // Two setups that start at once must not take the same folder.
        let _claiming = records::lock(&records::projects_folder(self.state), File::try_lock).await;
        let folders = SetupFolder::list(&records::projects_folder(self.state));
        let Found { record: previous, folder } = self.search(&folders, Purpose::Run).await;
        let was_running = records::is_locked(&folder);
        let record = self.updated(&previous, was_running);
        // The scaling needs no state folder, and the daemon warns if it cannot write to it.
        records::save(&folder, &record).ok();
        let old = &previous.identity.fingerprint;
        // The pools of another file that still exists were not removed, and must not be drained.
        if let (Some(from), Some(to)) = (old.files.first(), self.fingerprint.files.first())
            && from != to
            && !was_running
            && (previous.file_is_gone() || old.has_same_file(&self.fingerprint))
        {
            records::follow_moved_file(&folder, from, to).ok();
        }
        let warnings = match folders.iter().find(|known| known.path == folder) {
            Some(known) => self.pools_left_behind(known),
            None => Vec::from_iter(self.unclaimed_state_of_0_1(&folders)),
        };
        let running = records::lock(&folder, File::try_lock_shared).await;
        Setup { owner: self.owner(record, &folder, &folders), folder, warnings, _running: running }
    }

    /// Finds the setup that [`claim`](Self::claim) would, with a separate folder for a dry run.
    pub async fn find_for_dry_run(&self) -> Setup {
        let (owner, real_folder) = self.find_for(Purpose::DryRun).await;
        let folder = self.state.of_project(owner.project(), true);
        let folder = folder.with_file_name(real_folder.file_name().unwrap_or_default());
        Setup { owner, folder, warnings: Vec::new(), _running: None }
    }

    /// Finds the setup for a command other than `run`.
    pub async fn find(&self) -> Owner {
        self.find_for(Purpose::OtherCommand).await.0
    }

    async fn find_for(&self, purpose: Purpose) -> (Owner, PathBuf) {
        let folders = SetupFolder::list(&records::projects_folder(self.state));
        let Found { record, folder } = self.search(&folders, purpose).await;
        let record = self.updated(&record, records::is_locked(&folder));
        (self.owner(record, &folder, &folders), folder)
    }

    /// A warning for each pool that the setup ran from another file, and that this file lacks.
    fn pools_left_behind(&self, folder: &SetupFolder) -> Vec<String> {
        let mut pools = folder.files_of_pools();
        pools.retain(|name, file| {
            !self.fingerprint.has_file(file)
                && self.settings.pools.iter().all(|it| it.name != *name)
        });
        let warning = |(name, file)| {
            format!(
                "pool `{name}` of {file} is not in these settings, and its workers are left alone: \
                 to drain them, add the pool to the settings file and then remove it"
            )
        };
        pools.into_iter().map(warning).collect()
    }

    /// A dry run assumes a leader, because asking the broker takes the lock if it is free.
    async fn has_leader(&self, project: &str, purpose: Purpose) -> bool {
        purpose == Purpose::DryRun || self.surroundings.has_leader(project).await
    }

    async fn search(&self, folders: &[SetupFolder], purpose: Purpose) -> Found {
        let recorded = folders.iter().filter_map(|folder| {
            let record = folder.record.as_ref()?;
            let kinship = kinship(&self.fingerprint, &record.identity, record.file_is_gone())?;
            Some((kinship, record, &folder.path))
        });
        // `down` with a mistyped queue must not drain the setup that has the same image.
        let recorded = recorded.filter(|(kinship, ..)| {
            purpose != Purpose::OtherCommand || *kinship != Kinship::OtherQueues
        });
        // Of equally related setups, one that is running is tried first.
        let rank = |kinship, folder| (kinship, !records::is_locked(folder));
        let recorded =
            recorded.sorted_by_key(|(kinship, _, path)| rank(*kinship, *path)).collect_vec();
        // The state that 0.1 left for these settings outranks a setup that only resembles them.
        if recorded.first().is_none_or(|(kinship, ..)| *kinship > Kinship::SameProject)
            && let Some(found) = self.left_by_0_1(folders).await
        {
            return found;
        }
        for (kinship, record, folder) in recorded {
            let is_same = match kinship {
                Kinship::Unchanged | Kinship::SameProject | Kinship::Moved => true,
                _ if !records::is_locked(folder) => true,
                // A standby may reach the leader's broker at another address.
                Kinship::Readdressed => self.has_leader(&record.identity.project, purpose).await,
                Kinship::Overlapping | Kinship::OtherQueues => false,
            };
            if is_same {
                return Found { record: record.clone(), folder: folder.clone() };
            }
        }

        let mut others =
            folders.iter().filter_map(|it| Some(it.record.clone()?.identity)).collect_vec();
        let mut on_engine = self.surroundings.owners_on_engine().await;
        on_engine.retain(|found| others.iter().all(|other| other.id != found.identity.id));
        let identity = match self.owner_of_workers(&on_engine, purpose).await {
            Some(identity) => identity,
            None => {
                others.extend(on_engine.into_iter().map(|found| found.identity));
                self.new_identity(&others)
            }
        };
        let mut folder = self.state.of_project(&identity.project, false);
        if folders.iter().any(|taken| taken.path == folder) {
            // Dots in a project's name are escaped, so this is no other project's folder.
            folder.set_extension(&identity.id);
        }
        Found {
            record: SetupRecord { identity, former_names: FormerNames::default(), flag_pool: None },
            folder,
        }
    }

    /// The setup that has workers on the engine, and keeps its state elsewhere or has lost it.
    async fn owner_of_workers(&self, found: &[FoundOwner], purpose: Purpose) -> Option<Identity> {
        // A label's path may be of another host or container, so its file never counts as gone.
        let related = found
            .iter()
            .filter_map(|it| Some((kinship(&self.fingerprint, &it.identity, false)?, it)));
        for (kinship, found) in related.sorted_by_key(|(kinship, _)| *kinship) {
            let is_same = match kinship {
                Kinship::Unchanged | Kinship::SameProject | Kinship::Moved => true,
                // Two containers may have different files at one path, so the workers must match too.
                Kinship::Readdressed => {
                    found.has_same_workers
                        || (!self.fingerprint.name_is_derived
                            && self.fingerprint.shares_a_pool_image(&found.identity.fingerprint))
                }
                Kinship::Overlapping => !self.has_leader(&found.identity.project, purpose).await,
                Kinship::OtherQueues => false,
            };
            if is_same {
                return Some(found.identity.clone());
            }
        }
        None
    }

    fn new_identity(&self, others: &[Identity]) -> Identity {
        let plain = Identity::new(&self.fingerprint.name, self.fingerprint.clone());
        let namesakes = others.iter().filter(|other| other.project == plain.project).collect_vec();
        // On one vhost, two setups of one name would also share the leader lock.
        if namesakes.iter().any(|other| other.fingerprint.has_same_broker(&self.fingerprint)) {
            let source = self.fingerprint.files.first().unwrap_or(&plain.id);
            let project =
                format!("{}-{}", plain.project, &sha256_hex(source)[..NAME_SUFFIX_DIGITS]);
            return Identity::new(&project, self.fingerprint.clone());
        }
        // The id is taken if a namesake began on this broker, and has since moved to another.
        if namesakes.iter().any(|other| other.id == plain.id) {
            return Identity { id: format!("{:016x}", rand::random::<u64>()), ..plain };
        }
        plain
    }

    /// The record with the present settings.
    fn updated(&self, previous: &SetupRecord, is_running: bool) -> SetupRecord {
        let mut record = previous.clone();
        record.identity.fingerprint = self.fingerprint.clone();
        let flag_pool = self.settings.pools.first().filter(|_| self.fingerprint.is_by_flags());
        record.flag_pool = flag_pool.map(|pool| pool.name.clone());
        let former_pools = &mut record.former_names.flag_pools;
        if !is_running {
            former_pools.extend(previous.flag_pool.clone());
        }
        // Flags give one pool, so a new name is a rename. In a file it may be another pool.
        former_pools.retain(|former| record.flag_pool.as_ref().is_some_and(|pool| pool != former));
        record
    }

    fn owner(&self, record: SetupRecord, folder: &Path, folders: &[SetupFolder]) -> Owner {
        let others = folders.iter().filter(|other| other.path != folder);
        let others = others.filter_map(|other| other.record.as_ref());
        Owner {
            name_was_taken: folder != self.state.of_project(&record.identity.project, false),
            other_ids: others.clone().map(|it| it.identity.id.clone()).collect(),
            flag_pool: record.flag_pool,
            other_folders: others
                .flat_map(|it| it.identity.fingerprint.folders())
                .map(PathBuf::from)
                .collect(),
            identity: record.identity,
            former_names: record.former_names,
        }
    }
}
